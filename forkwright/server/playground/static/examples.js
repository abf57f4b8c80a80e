// The answers that are kept as examples.

import { element, find, setText } from "./dom.js";
import { asJsonLines } from "./job.js";
import { load, save } from "./store.js";

/** @typedef {import("./job.js").Example} Example */

export class Examples {
  /** By the names of a schema's fields. So each job has its own, and a new description loses none. */
  #all = load("examples", /** @type {Record<string, Example[]>} */ ({}));
  #key = "";

  /** @param {() => void} onChange */
  constructor(onChange) {
    this.onChange = onChange;
    find("#export", HTMLElement).onclick = () => this.#export();
  }

  get list() {
    return this.#all[this.#key] ?? [];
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
    this.#all[this.#key] = list;
    save("examples", this.#all);
    this.#show();
    this.onChange();
  }

  #show() {
    const items = this.list.map((example) => {
      const onclick = () => this.#set(this.list.filter((other) => other !== example));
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
