// An extraction job: as a request, and as code to run elsewhere.

import { parse, pretty } from "./json.js";
import { withPicture } from "./picture.js";
import { outline } from "./schema.js";

/**
 * @typedef {{text: string, value: unknown}} Example
 * @typedef {{schema: any, text: string, picture: string, examples: Example[]}} Job
 * @typedef {{url: string, model: string, hasKey: boolean}} Server
 */

const EXAMPLES_SHOWN = 8;

/**
 * A picture has no text to quote, so its quotes become plain strings.
 * @param {unknown} schema
 */
export function withoutQuotes(schema) {
  return parse(
    JSON.stringify(schema, (key, value) => (key === "format" && value === "quote" ? undefined : value)),
  );
}

/** @param {Job} job */
export function requestOf({ schema, text, picture, examples }) {
  const instruction = `Extract the facts from the ${picture ? "image" : "text"}.\n${outline(schema)}`;
  const shown = examples.slice(-EXAMPLES_SHOWN).flatMap((example) => [
    { role: "user", content: example.text },
    { role: "assistant", content: spaced(example.value) },
  ]);
  const messages = picture
    ? [{ role: "user", content: withPicture(picture, instruction) }]
    : [{ role: "system", content: instruction }, ...shown, { role: "user", content: text }];
  const response_format = { type: "json_schema", json_schema: { name: "value", schema } };
  return { messages, response_format, temperature: 0, max_tokens: 1024, logprobs: true };
}

/** @param {Example[]} examples */
export function asJsonLines(examples) {
  return examples.map((example) => `${JSON.stringify(example)}\n`).join("");
}

/** @type {Record<string, (job: Job, server: Server) => string>} */
export const SNIPPETS = {
  python(job, { url, hasKey }) {
    const pairs = job.examples.map(({ text, value }) => `    (${python(text)}, ${python(value)}),\n`);
    return `${hasKey ? "import os\n\n" : ""}import forkwright as fw

schema = ${python(job.schema, 4)}
examples = [${pairs.length ? "\n" : ""}${pairs.join("")}]
document = ${job.picture ? 'fw.image("picture.png")' : python(job.text)}

with fw.connect(${python(url)}${hasKey ? ', api_key=os.environ["FORKWRIGHT_API_KEY"]' : ""}) as client:
    result = client.run(fw.extract(schema, examples=examples)(document))
    print(result.value, result.details("value").confidence)
`;
  },

  curl(job, { url, model, hasKey }) {
    const key = hasKey ? ' -H "Authorization: Bearer $FORKWRIGHT_API_KEY"' : "";
    const command = `curl ${url}/v1/chat/completions -H "Content-Type: application/json"${key} --data-binary @-`;
    return hereDocument(command, pretty({ model, ...requestOf(job) }));
  },

  command(job, { url }) {
    const hasExamples = job.examples.length > 0;
    const flags = `--url ${url} --schema schema.json${hasExamples ? " --examples examples.jsonl" : ""}`;
    return [
      hereDocument("cat > schema.json", pretty(job.schema)),
      hasExamples ? hereDocument("cat > examples.jsonl", asJsonLines(job.examples).trimEnd()) : "",
      job.picture
        ? `forkwright extract ${flags} picture.png\n`
        : hereDocument(`forkwright extract ${flags} --format jsonl`, JSON.stringify({ text: job.text })),
    ].join("");
  },
};

/**
 * No line of JSON can be the bare word that ends it.
 * @param {string} command
 * @param {string} json
 */
function hereDocument(command, json) {
  return `${command} <<'END'\n${json}\nEND\n`;
}

/**
 * JSON is Python, but for three words.
 * @param {unknown} value
 */
function python(value, indent = 0) {
  /** @type {Record<string, string>} */
  const words = { true: "True", false: "False", null: "None" };
  const json = indent ? JSON.stringify(value, null, indent) : spaced(value);
  return json.replace(/"(?:[^"\\]|\\.)*"|true|false|null/g, (token) => words[token] ?? token);
}

/**
 * JSON with the spaces that the model must write too.
 * @param {unknown} value
 */
function spaced(value) {
  return JSON.stringify(value, null, 1).replace(/(,?)\n */g, (_, comma) => comma && ", ");
}
