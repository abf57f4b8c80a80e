// Checks a corrected value against the bounds that its schema sets.

/**
 * Throws unless some variant of the value's type allows it.
 * @param {import("./schema.js").Schema[]} options
 * @param {unknown} value
 */
export function checkLimits(options, value) {
  const types = typeof value === "number" ? ["number", "integer"] : [typeof value];
  const own = options.filter((one) => [one.type].flat().some((type) => types.includes(type)));
  const problems = own.map((one) =>
    typeof value === "number"
      ? numberProblem(one, value)
      : typeof value === "string" && textProblem(one, value),
  );
  if (problems.length && problems.every(Boolean)) throw new Error(`This must ${problems[0]}.`);
}

/**
 * @param {import("./schema.js").Schema} schema
 * @param {number} value
 */
function numberProblem(schema, value) {
  if (value < schema.minimum) return `be at least ${schema.minimum}`;
  if (value > schema.maximum) return `be at most ${schema.maximum}`;
  if (value <= schema.exclusiveMinimum) return `be more than ${schema.exclusiveMinimum}`;
  return value >= schema.exclusiveMaximum && `be less than ${schema.exclusiveMaximum}`;
}

/**
 * @param {import("./schema.js").Schema} schema
 * @param {string} value
 */
function textProblem(schema, value) {
  if ([...value].length < schema.minLength) return `have at least ${schema.minLength} characters`;
  if ([...value].length > schema.maxLength) return `have at most ${schema.maxLength} characters`;
  if (schema.pattern && !new RegExp(schema.pattern).test(value)) return `match ${schema.pattern}`;
  return (
    schema.format === "date" && new Date(value).toJSON()?.slice(0, 10) !== value && "be a date, as YYYY-MM-DD"
  );
}
