// What a JSON Schema says of each part of a value.

/** @typedef {Record<string, any>} Schema */

/**
 * The schema and all that it refers to or combines, in one list.
 * @param {any} schema
 * @param {any} root
 * @param {Set<Schema>} found
 * @returns {Schema[]}
 */
export function variants(schema, root, found = new Set()) {
  if (schema && typeof schema === "object" && !found.has(schema)) {
    found.add(schema);
    const steps = typeof schema.$ref === "string" ? schema.$ref.split("/").slice(1) : null;
    const target = steps?.reduce((/** @type {any} */ part, /** @type {string} */ step) => part?.[step], root);
    for (const part of [target, schema.anyOf, schema.oneOf, schema.allOf].flat()) variants(part, root, found);
  }
  return [...found];
}

/**
 * @param {any} root
 * @param {import("./json.js").Path} path
 */
export function variantsAt(root, path) {
  let options = variants(root, root);
  for (const step of path) {
    const parts = options.map((one) =>
      typeof step === "number"
        ? (one.prefixItems?.[step] ?? one.items)
        : (one.properties?.[step] ?? one.additionalProperties),
    );
    options = parts.flatMap((part) => variants(part, root));
  }
  return options;
}

/**
 * All the values that a keyword has, or lists, in any of the variants.
 * @param {Schema[]} options
 * @param {string} keyword
 */
export function listed(options, keyword) {
  return [...new Set(options.flatMap((one) => (keyword in one ? one[keyword] : [])))];
}

/**
 * The schema as a list of fields. Shown JSON Schema itself, a small model copies its keywords.
 * @param {any} root
 */
export function outline(root) {
  const shown = new Set();
  /**
   * @param {Schema[]} options
   * @param {string} indent
   * @returns {string[]}
   */
  function fields(options, indent) {
    const items = options.flatMap((one) => variants(one.items, root));
    const objects = [...options, ...items].filter((one) => !shown.has(one) && shown.add(one));
    return objects
      .flatMap((one) => Object.entries(one.properties ?? {}))
      .flatMap(([name, schema]) => {
        const member = variants(schema, root);
        const line = [`${indent}- ${name} (${kindOf(member)})`, ...listed(member, "description").slice(0, 1)];
        return [line.join(": "), ...fields(member, `${indent}  `)];
      });
  }
  const options = variants(root, root);
  return [`Reply with JSON: ${kindOf(options)}.`, ...fields(options, "")].join("\n");
}

/** @param {Schema[]} options */
function kindOf(options) {
  const names = new Map([
    ["quote", "text copied exactly"],
    ["date", "date as YYYY-MM-DD"],
  ]);
  const choices = listed(options, "enum").map((value) => JSON.stringify(value));
  const [format] = listed(options, "format");
  const types = listed(options, "type").map(
    (type) => (type === "string" && (names.get(format) ?? format)) || type,
  );
  return (choices.length ? choices : types).join(" or ") || "any";
}
