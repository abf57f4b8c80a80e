// Highlights in a textarea, which cannot show any itself.

import { element } from "./dom.js";

/** @typedef {[start: number, end: number]} Span */

export class Marks {
  /** @param {HTMLTextAreaElement} textarea It stands in an element of class "marked". */
  constructor(textarea) {
    this.textarea = textarea;
    this.copy = element("div", { ariaHidden: "true" });
    textarea.before(this.copy);
    textarea.addEventListener("input", () => this.show([]));
    this.show([]);
  }

  /**
   * @param {Span[]} spans
   * @param {Span} [active] It stands out, and is scrolled to.
   */
  show(spans, active) {
    const text = this.textarea.value;
    const all = active ? [...spans, active] : spans;
    const edges = [...new Set([0, ...all.flat(), text.length])].sort((a, b) => a - b);
    const pieces = edges.slice(1).map((end, index) => {
      const start = edges[index] ?? 0;
      const covers = (/** @type {Span} */ span) => span[0] <= start && end <= span[1];
      const className = active && covers(active) ? "active" : "";
      return all.some(covers)
        ? element("mark", { className }, text.slice(start, end))
        : text.slice(start, end);
    });
    this.copy.replaceChildren(...pieces, "\n");
    this.reveal();
  }

  /** Scrolls only the box, since moving the page would move the pointer off what it points at. */
  reveal() {
    const [mark, box] = [this.copy.querySelector(".active"), this.copy.parentElement];
    if (!mark || !box) return;
    const offset = mark.getBoundingClientRect().top - box.getBoundingClientRect().top;
    if (offset < 0 || offset > box.clientHeight - 24) box.scrollTop += offset - box.clientHeight / 2;
  }
}
