// The rows of an extracted value: each field with its confidence, and an input that corrects it.

import { control } from "./control.js";
import { element, messageOf, percent } from "./dom.js";
import { leaves, pointerOf } from "./json.js";
import { checkLimits } from "./limits.js";
import { listed, variantsAt } from "./schema.js";

/**
 * @typedef {import("./marked.js").Span} Span
 * @typedef {import("./completion.js").FieldDetails} FieldDetails
 * @typedef {object} Answer
 * @property {any} schema
 * @property {string} source The document's text, or "" for a picture.
 * @property {string} json It may be unfinished.
 * @property {Record<string, FieldDetails>} [fields] They come when the value is whole.
 * @property {number} [confidence]
 * @typedef {object} Handlers
 * @property {(span?: Span) => void} point Called with a quote's place while its row is pointed at.
 * @property {(path: import("./json.js").Path, value: unknown) => void} correct
 */

/**
 * @param {Answer} answer
 * @param {Handlers} handlers
 */
export function fieldRows(answer, handlers) {
  return leaves(answer.json).map(({ path, value }, index) => {
    const options = variantsAt(answer.schema, path);
    const details = () => answer.fields?.[pointerOf(path)];
    const { input, read } = control(options, value);
    Object.assign(input, { id: `field-${index}`, disabled: !answer.fields });
    const chance = element("span", { className: "chance" }, ...meter(details()));
    const note = element(
      "p",
      { className: "quiet" },
      details()?.overruled && "The schema overruled the model here.",
    );
    const label = element("label", { htmlFor: input.id }, path.join(".") || "value");
    const row = element("div", { className: "field" }, label, input, chance, note);
    const point = () => handlers.point(spanOf(details(), answer.source));
    const isQuote = listed(options, "format").includes("quote");
    input.oninput = () => {
      try {
        const corrected = read() ?? (listed(options, "type").includes("null") ? null : "");
        if (corrected === "" && typeof value !== "string") throw new Error("This cannot be empty.");
        checkLimits(options, corrected);
        const span = isQuote && typeof corrected === "string" ? quoted(corrected, answer.source) : null;
        if (answer.fields) answer.fields[pointerOf(path)] = { confidence: null, overruled: false, span };
        setNote(input, note, "");
        chance.replaceChildren(...meter(details()));
        handlers.correct(path, corrected);
        point();
      } catch (error) {
        setNote(input, note, messageOf(error));
      }
    };
    for (const type of ["pointerenter", "focusin"]) row.addEventListener(type, point);
    for (const type of ["pointerleave", "focusout"]) row.addEventListener(type, () => handlers.point());
    return row;
  });
}

/**
 * The server counts characters, and JavaScript counts UTF-16 units.
 * @param {FieldDetails | undefined} details
 * @param {string} source
 * @returns {Span | undefined}
 */
export function spanOf(details, source) {
  const units = (/** @type {number} */ count) => [...source].slice(0, count).join("").length;
  return details?.span ? [units(details.span[0]), units(details.span[1])] : undefined;
}

/**
 * @param {string} quote
 * @param {string} source
 * @returns {Span}
 */
function quoted(quote, source) {
  if (!source.includes(quote)) throw new Error("A quote must stand in the document.");
  const start = [...source.slice(0, source.indexOf(quote))].length;
  return [start, start + [...quote].length];
}

/** @param {FieldDetails | undefined} details */
function meter(details) {
  if (!details) return [];
  const value = details.confidence;
  if (value === null) return [element("span"), element("span", { className: "quiet" }, "yours")];
  return [
    element("meter", { low: 0.5, high: 0.8, optimum: 1, value, ariaLabel: "Confidence" }),
    percent(value),
  ];
}

/**
 * @param {HTMLElement} input
 * @param {HTMLElement} note
 * @param {string} problem
 */
function setNote(input, note, problem) {
  input.ariaInvalid = String(Boolean(problem));
  Object.assign(note, { className: "error", textContent: problem });
}
