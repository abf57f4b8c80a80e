// The answers that are kept as examples.

import { element, find, setText } from "./dom.js";
import { asJsonLines } from "./job.js";
import { load, save } from "./store.js";

/** @typedef {import("./job.js").Example} Example */

/** Read at each use, since another tab may have changed them. */
function stored() {
  return load("examples", /** @type {Record<string, Example[]>} */ ({}));
}

export class Examples {
  /** The names of a schema's fields. So each job has its own examples, and a new description loses none. */
  #key = "";

  /** @param {() => void} onChange */
  constructor(onChange) {
    this.onChange = onChange;
    find("#export", HTMLElement).onclick = () => this.#export();
    addEventListener("storage", onChange);
  }

  get list() {
    return stored()[this.#key] ?? [];
  }

  /** @param {unknown} schema */
  choose(schema) {
    const names = new Set();
    JSON.stringify(schema, (key, value) => {
      if (key === "properties") for (const name in value) names.add(name);
      return value;
    });
    this.#key = JSON.stringify([...names].sort());
    this.#show();
  }

  /** @param {Example} example */
  keep(example) {
    this.#set([...this.list.filter(({ text }) => text !== example.text), example]);
    find("#examples-box", HTMLDetailsElement).open = true;
  }

  /** @param {Example[]} list */
  #set(list) {
    save("examples", { ...stored(), [this.#key]: list });
    this.#show();
    this.onChange();
  }

  #show() {
    const items = this.list.map((example) => {
      const onclick = () => this.#set(this.list.filter(({ text }) => text !== example.text));
      const text = element(
        "span",
        { className: "quiet", title: JSON.stringify(example.value) },
        example.text,
      );
      return element("li", {}, text, element("button", { type: "button", onclick }, "Remove"));
    });
    find("#examples", HTMLElement).replaceChildren(...items);
    find("#export", HTMLButtonElement).disabled = !items.length;
    setText("#example-count", String(items.length));
  }

  #export() {
    const href = URL.createObjectURL(new Blob([asJsonLines(this.list)], { type: "application/jsonl" }));
    element("a", { href, download: "examples.jsonl" }).click();
    URL.revokeObjectURL(href);
  }
}
