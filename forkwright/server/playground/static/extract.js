// The Extract view.

import { ApiError, apiKey } from "./api.js";
import { complete } from "./completion.js";
import { find, messageOf, percent, setText } from "./dom.js";
import { Examples } from "./examples.js";
import { fieldRows, spanOf } from "./fields.js";
import { requestOf, SNIPPETS, withoutQuotes } from "./job.js";
import { locate, parse, replaced } from "./json.js";
import { Marks } from "./marked.js";
import { Picture } from "./picture.js";
import { Runner } from "./runner.js";
import { SAMPLES } from "./samples.js";
import { fill, load, remembered, save } from "./store.js";

const KEYWORDS = ["type", "properties", "items", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"];

const form = find("#extract-form", HTMLFormElement);
const source = remembered(find("#source", HTMLTextAreaElement), SAMPLES[0]?.text);
const schema = remembered(find("#schema", HTMLTextAreaElement), SAMPLES[0]?.schema);
const language = remembered(find("#language", HTMLSelectElement), "python");
const sample = find("#sample", HTMLSelectElement);
const fields = find("#fields", HTMLElement);
const keep = find("#keep", HTMLButtonElement);
const [sourceMarks, schemaMarks] = [new Marks(source), new Marks(schema)];
const picture = new Picture("source", form, "#source-error", showJob);
const examples = new Examples(showJob);
const runner = new Runner(form, extract, showError);
let answer = load("answer", /** @type {import("./fields.js").Answer | null} */ (null));
let model = "";

/** @param {string} name */
export function setModel(name) {
  model = name;
  showJob();
}

/** Throws a `SyntaxError` if the schema is not JSON. */
function currentJob() {
  const given = parse(schema.value);
  examples.choose(given);
  const text = picture.url ? "" : source.value;
  return {
    schema: picture.url ? withoutQuotes(given) : given,
    text,
    picture: picture.url,
    examples: examples.list,
  };
}

/** @param {AbortSignal} signal */
async function extract(signal) {
  for (const name of ["source", "schema", "extract"]) setText(`#${name}-error`, "");
  const job = currentJob();
  if (!job.picture && !job.text.trim()) {
    setText("#source-error", "Paste some text or drop a picture first.");
    return "";
  }
  if (!KEYWORDS.some((keyword) => job.schema?.[keyword] !== undefined)) {
    setText(
      "#schema-error",
      'This schema allows any value. Start it with {"type": "object", "properties": …',
    );
    return "";
  }
  const started = { schema: job.schema, source: job.text, json: "" };
  setAnswer(started);
  const progress = (/** @type {{content: string}} */ { content }) => setAnswer({ ...started, json: content });
  const { reply, ending, status } = await complete(requestOf(job), signal, progress);
  if (ending.finish_reason === "length") throw new Error("The value is unfinished: it ran out of tokens.");
  setAnswer({ ...started, json: reply.content, fields: ending.fields ?? {}, confidence: ending.confidence });
  return status;
}

/** @param {unknown} error */
function showError(error) {
  const isRefused =
    error instanceof ApiError && (error.kind === "GrammarError" || /^response_format/.test(error.param));
  if (!(isRefused || error instanceof SyntaxError)) {
    const isDocument =
      error instanceof ApiError && /^(Input|ContextLength|TooLarge)Error/.test(error.kind ?? "");
    setText(isDocument ? "#source-error" : "#extract-error", messageOf(error));
    return;
  }
  const span = isRefused ? locate(schema.value, error.pointer ?? "") : syntaxErrorSpan(error.message);
  const line = span ? `Line ${schema.value.slice(0, span[0]).split("\n").length}: ` : "";
  setText("#schema-error", line + error.message);
  schemaMarks.show([], span);
  find("#schema-error", HTMLElement).scrollIntoView({ block: "center" });
}

/**
 * @param {string} message
 * @returns {import("./marked.js").Span | undefined}
 */
function syntaxErrorSpan(message) {
  const position = Math.min(Number(/position (\d+)/.exec(message)?.[1]), schema.value.length - 1);
  return position >= 0 ? [position, position + 1] : undefined;
}

/** @param {typeof answer} next */
function setAnswer(next) {
  answer = next;
  if (!answer?.json || answer.fields) save("answer", answer);
  fields.replaceChildren(...(answer ? fieldRows(answer, { point: showQuotes, correct }) : []));
  setText(
    "#confidence",
    typeof answer?.confidence === "number" ? `${percent(answer.confidence)} as a whole` : "",
  );
  showQuotes();
  enableKeeping();
}

/** @type {import("./fields.js").Handlers["correct"]} */
function correct(path, value) {
  if (!answer) return;
  answer.json = JSON.stringify(replaced(parse(answer.json), path, value));
  save("answer", answer);
}

function enableKeeping() {
  keep.disabled = !answer?.fields || !answer.source || Boolean(fields.querySelector("[aria-invalid=true]"));
}

/** @param {import("./marked.js").Span} [active] */
function showQuotes(active) {
  if (answer?.source !== source.value) return;
  const spans = Object.values(answer.fields ?? {}).map((details) => spanOf(details, source.value));
  sourceMarks.show(
    spans.filter((span) => span !== undefined),
    active,
  );
}

function showJob() {
  find("#source-box", HTMLElement).hidden = Boolean(picture.url);
  const url = new URL(".", location.href).href.slice(0, -1);
  try {
    setText(
      "#snippet",
      SNIPPETS[language.value]?.(currentJob(), { url, model, hasKey: Boolean(apiKey.get()) }) ?? "",
    );
  } catch {
    setText("#snippet", "The schema is not JSON.");
  }
}

sample.append(...SAMPLES.map(({ name }) => new Option(name)));
sample.onchange = () => {
  const chosen = SAMPLES[sample.selectedIndex - 1];
  if (!chosen) return;
  runner.stop();
  picture.set("");
  fill(source, chosen.text);
  fill(schema, chosen.schema);
  setAnswer(null);
};
schema.addEventListener("input", () => setText("#schema-error", ""));
form.addEventListener("input", showJob);
language.addEventListener("change", showJob);
fields.addEventListener("input", enableKeeping);
keep.onclick = () => {
  if (!answer) return;
  examples.choose(answer.schema);
  examples.keep({ text: answer.source, value: parse(answer.json) });
};
find("#copy", HTMLElement).onclick = () => {
  // The clipboard's own API is missing on plain HTTP, except at localhost.
  getSelection()?.selectAllChildren(find("#snippet", HTMLElement));
  document.execCommand("copy");
};
setAnswer(answer);
showJob();
