"""Schemas and values over a few names and numbers, so that keywords often meet and values often fit."""

NAMES = "abc"
SCALARS = [None, True, False, -1, 0, 1, 2, 3, 6, 0.5, 2.5, "", "a", "b", "ab", "abc", "é"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]


def random_value(rng, depth=2):
    kind = rng.random()
    if not depth or kind < 0.5:
        return rng.choice(SCALARS)
    if kind < 0.75:
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    return {name: random_value(rng, depth - 1) for name in rng.sample(NAMES, rng.randrange(3))}


def random_schema(rng):
    schema = _schema(rng, 3, refers=True) | {"$defs": {"part": _schema(rng, 1, refers=False)}}
    return schema | {"type": rng.choice(TYPES)} if rng.random() < 0.5 else schema


def _schema(rng, depth, refers):
    def child():
        return rng.random() < 0.6 if rng.random() < 0.1 else _schema(rng, depth - 1, refers)

    def children():
        return [child() for _ in range(rng.randint(1, 3))]

    def names():
        return rng.sample(NAMES, rng.randint(1, 2))

    makers = {
        "type": lambda: rng.sample(TYPES, rng.randint(1, 3)),
        "enum": lambda: rng.sample(SCALARS, 4),
        "const": lambda: rng.choice(SCALARS),
        "multipleOf": lambda: rng.choice([2, 3, 0.5]),
        "pattern": lambda: rng.choice(["^a", "b$", "^[ab]*$", "^(?!a)"]),
        "required": names,
        "uniqueItems": lambda: True,
        "dependentRequired": lambda: {rng.choice(NAMES): names()},
    }
    for bound in ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"):
        makers[bound] = lambda: rng.choice([-1, 0, 1, 2.5, 3])
    for counted in ("Length", "Items", "Properties", "Contains"):
        makers |= dict.fromkeys((f"min{counted}", f"max{counted}"), lambda: rng.randrange(3))
    if refers:
        makers["$ref"] = lambda: "#/$defs/part"
    if depth:
        makers |= dict.fromkeys(("allOf", "anyOf", "oneOf", "prefixItems"), children)
        makers |= dict.fromkeys(("not", "if", "items", "contains", "unevaluatedItems"), child)
        makers |= dict.fromkeys(("additionalProperties", "propertyNames", "unevaluatedProperties"), child)
        for keyword in ("properties", "patternProperties", "dependentSchemas"):
            makers[keyword] = lambda: {name: child() for name in names()}
    favoured = ["type", "enum", *("not", "if", "oneOf", "properties") * bool(depth)]
    keywords = rng.sample(list(makers), rng.randint(1, 3)) + rng.sample(favoured, rng.randrange(2))
    schema = {keyword: makers[keyword]() for keyword in keywords}
    return schema | {"then": child(), "else": child()} if "if" in schema else schema
