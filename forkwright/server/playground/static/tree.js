// A running program's branches, side by side under the branch that forked them.

import { element } from "./dom.js";

/** @typedef {{kind: string, branch: number[], name: string | null, text: string, value: any}} ProgramEvent */

export class Branch {
  /** @type {Map<number, Branch>} */
  #children = new Map();
  /** @type {Map<string, HTMLElement>} The text of each output that is being written. */
  #open = new Map();

  /** @param {number[]} path */
  constructor(path = []) {
    this.path = path;
    const title = element("h2", {}, path.length ? `branch ${path.join(".")}` : "trunk");
    this.node = element("div", { className: "branch card stack" }, title);
  }

  /** @param {ProgramEvent} event */
  add(event) {
    const { kind, name, text, value } = event;
    const index = event.branch[this.path.length];
    if (index !== undefined) this.#child(index).add(event);
    else if (kind === "text" || kind === "reasoning") this.#output(kind, name).append(text);
    else this.#open.clear();
    if (index === undefined && kind === "tool") {
      const call = `${value.name}(${JSON.stringify(value.arguments)}) → ${value.error ?? value.result}`;
      this.node.append(element("pre", { className: "call" }, call));
    }
  }

  /**
   * @param {string} kind
   * @param {string | null} name
   */
  #output(kind, name) {
    const label = [name, kind === "reasoning" && kind].filter(Boolean).join(", ");
    let output = this.#open.get(label);
    if (!output) {
      output = element("div", { className: kind === "text" ? "text" : "text reasoning" });
      this.node.append(element("div", {}, element("code", { className: "quiet" }, label), output));
      this.#open.set(label, output);
    }
    return output;
  }

  /** @param {number} index */
  #child(index) {
    const known = this.#children.get(index);
    if (known) return known;
    const child = new Branch([...this.path, index]);
    const last = this.node.lastElementChild;
    const fork = last?.matches(".fork") ? last : this.node.appendChild(element("div", { className: "fork" }));
    // Branches may begin in any order.
    const later = [...this.#children].filter(
      ([other, { node }]) => other > index && node.parentNode === fork,
    );
    fork.insertBefore(child.node, later.sort(([a], [b]) => a - b)[0]?.[1].node ?? null);
    this.#children.set(index, child);
    return child;
  }
}
