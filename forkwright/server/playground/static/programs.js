// The Programs view: a form for each served program, its branches as they run, and its trace.

import { stream } from "./api.js";
import { control } from "./control.js";
import { element, find, messageOf, setText } from "./dom.js";
import { pretty } from "./json.js";
import { Runner, tokenCounts } from "./runner.js";
import { listed, variants } from "./schema.js";
import { load, save } from "./store.js";
import { Branch } from "./tree.js";

/**
 * @typedef {{name: string, description: string, arguments: import("./schema.js").Schema}} Program
 * @typedef {{events: import("./tree.js").ProgramEvent[], value: unknown, trace: string}} Run
 */

const form = find("#program-form", HTMLFormElement);
const menu = find("#program", HTMLSelectElement);
const runner = new Runner(form, run, showError);
/** @type {Program[]} */
let programs = [];
/** @type {ReturnType<typeof argumentField>[]} */
let fields = [];

/** @param {Program[]} served */
export function listPrograms(served) {
  programs = served;
  form.hidden = !programs.length;
  find("#no-programs", HTMLElement).hidden = !form.hidden;
  const chosen = load("program", "");
  menu.replaceChildren(...programs.map(({ name }) => new Option(name, name, false, name === chosen)));
  showForm();
}

function showForm() {
  const program = programs[menu.selectedIndex];
  if (!program) return;
  setText("#description", program.description);
  fields = Object.keys(program.arguments.properties).map((name) => argumentField(program, name));
  find("#arguments", HTMLElement).replaceChildren(...fields.map(({ node }) => node));
}

/**
 * @param {Program} program
 * @param {string} name
 */
function argumentField(program, name) {
  const options = variants(program.arguments.properties[name], program.arguments);
  const { input, read } = control(options, options[0]?.default);
  const key = `argument.${program.name}.${name}`;
  Object.assign(input, { id: `argument-${name}`, value: load(key, input.value) });
  input.oninput = () => save(key, input.value);
  const hint = element("p", { className: "quiet" }, listed(options, "description")[0]);
  const error = element("p", { className: "error", role: "alert" });
  const node = element("div", {}, element("label", { htmlFor: input.id }, name), hint, input, error);
  return { name, node, input, read, error };
}

/** @param {AbortSignal} signal */
async function run(signal) {
  setText("#program-error", "");
  const args = readArguments();
  if (!args) return "";
  const [events, tree] = [/** @type {Run["events"]} */ ([]), showRun(null)];
  for await (const event of stream(
    `v1/programs/${encodeURIComponent(menu.value)}`,
    { args, trace: true },
    signal,
  )) {
    if (event.kind === "result") {
      showRun({ events, value: event.value, trace: event.trace });
      return tokenCounts(event.usage.prompt_tokens, event.usage.cached_tokens, event.usage.generated_tokens);
    }
    events.push(event.kind === "tool" ? event : { ...event, value: null });
    tree.add(event);
    find("#tree", HTMLElement).hidden = false;
  }
  return "";
}

/** Null if one cannot be read. */
function readArguments() {
  const entries = fields.map(({ name, read, error }) => {
    try {
      error.textContent = "";
      return [name, read()];
    } catch (problem) {
      error.textContent = messageOf(problem);
      return [];
    }
  });
  return entries.every((entry) => entry.length) ? Object.fromEntries(entries) : null;
}

/** @param {unknown} problem */
function showError(problem) {
  const message = messageOf(problem);
  const field = fields.find(({ name }) => /argument '(\w+)/.exec(message)?.[1] === name);
  (field?.error ?? find("#program-error", HTMLElement)).textContent = message;
  field?.input.focus();
}

/** @param {Run | null} next */
function showRun(next) {
  save("run", next);
  const tree = new Branch();
  for (const event of next?.events ?? []) tree.add(event);
  Object.assign(find("#tree", HTMLElement), { hidden: !next?.events.length }).replaceChildren(tree.node);
  find("#outcome", HTMLElement).hidden = !next;
  setText("#result", typeof next?.value === "string" ? next.value : pretty(next?.value ?? null));
  find("#trace", HTMLElement).replaceChildren(next ? traceFrame(next.trace) : "");
  return tree;
}

/**
 * The page in this frame has a policy that allows a trace's styles, and a sandboxed frame for it.
 * @param {string} html
 */
function traceFrame(html) {
  const frame = element("iframe", { title: "Trace", src: "playground/trace.html" });
  frame.onload = () => frame.contentDocument?.querySelector("iframe")?.setAttribute("srcdoc", html);
  return frame;
}

menu.onchange = () => {
  runner.stop();
  save("program", menu.value);
  setText("#program-error", "");
  showForm();
  showRun(null);
};
showRun(load("run", null));
