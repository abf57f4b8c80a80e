// An input for a value, chosen by the value's schema.

import { element } from "./dom.js";
import { parse } from "./json.js";
import { listed } from "./schema.js";

/**
 * `read` returns the value, or undefined if the input is empty and null is not allowed. It throws if the text
 * is not of the schema's type.
 * @param {import("./schema.js").Schema[]} options
 * @param {unknown} value
 * @returns {{input: HTMLSelectElement | HTMLTextAreaElement, read: () => unknown}}
 */
export function control(options, value) {
  const types = listed(options, "type");
  const others = types.filter((type) => type !== "null");
  const empty = types.includes("null") ? null : undefined;
  const choices = others.join() === "boolean" ? [true, false] : choicesOf(options);
  if (choices.length) return menu([...new Set(empty === null ? [...choices, null] : choices)], value);
  const isText =
    others.join() === "string" || typeof value === "string" || (!others.length && value === undefined);
  const input = element("textarea", { rows: 1, className: isText ? "" : "code", spellcheck: isText });
  input.value = value === undefined || value === null ? "" : isText ? String(value) : JSON.stringify(value);
  input.placeholder = empty === null ? "null" : others.join(" or ");
  const read = () => (input.value === "" ? empty : isText ? input.value : typed(input.value, others));
  return { input, read };
}

/**
 * None, if a variant also allows values that it does not list.
 * @param {import("./schema.js").Schema[]} options
 */
function choicesOf(options) {
  const isOpen = options.some((one) => one.type && one.type !== "null" && !one.enum && !("const" in one));
  return isOpen ? [] : [...listed(options, "enum"), ...listed(options, "const")];
}

/**
 * @param {unknown[]} choices
 * @param {unknown} value
 */
function menu(choices, value) {
  const labels = choices.map((choice) => (typeof choice === "string" ? choice : JSON.stringify(choice)));
  const input = element("select", {}, ...labels.map((label) => new Option(label)));
  const chosen = choices.findIndex((choice) => JSON.stringify(choice) === JSON.stringify(value));
  input.selectedIndex = Math.max(chosen, 0);
  return { input, read: () => choices[input.selectedIndex] };
}

/**
 * @param {string} text
 * @param {string[]} types
 */
function typed(text, types) {
  const isNumeric = types.length > 0 && types.every((type) => type === "number" || type === "integer");
  const [pattern, name] = types.includes("number")
    ? [/^\s*-?\d/, "a number"]
    : [/^\s*-?\d+\s*$/, "a whole number"];
  try {
    if (!isNumeric || pattern.test(text)) return parse(text);
  } catch {
    if (types.includes("string")) return text;
  }
  throw new Error(isNumeric ? `This must be ${name}.` : "This must be JSON.");
}
