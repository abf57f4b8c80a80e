// A form that runs one request at a time, with its run button, its stop button and its status line.

import { find } from "./dom.js";

export class Runner {
  /** @type {AbortController | null} */
  running = null;

  /**
   * @param {HTMLFormElement} form
   * @param {(signal: AbortSignal) => Promise<string>} work It returns the status to show.
   * @param {(error: unknown) => void} showError
   */
  constructor(form, work, showError) {
    this.form = form;
    this.work = work;
    this.showError = showError;
    this.runButton = find(".run", HTMLButtonElement, form);
    this.stopButton = find(".stop", HTMLButtonElement, form);
    this.status = find(".status", HTMLElement, form);
    this.stopButton.onclick = () => this.stop();
    form.onsubmit = (event) => {
      event.preventDefault();
      this.run();
    };
    form.closest("section")?.addEventListener("keydown", (event) => {
      if (event.key === "Escape") this.stop();
      if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) this.run();
    });
  }

  async run() {
    if (this.running) return;
    const { signal } = this.setRunning(new AbortController());
    const started = performance.now();
    this.status.textContent = "Working…";
    try {
      const status = await this.work(signal);
      this.status.textContent =
        status && `${status} · ${((performance.now() - started) / 1000).toFixed(1)}\u00a0s`;
    } catch (error) {
      this.status.textContent = signal.aborted ? "Stopped." : "";
      if (!signal.aborted) this.showError(error);
    } finally {
      this.setRunning(null);
    }
  }

  stop() {
    this.running?.abort();
  }

  /**
   * @template {AbortController | null} Running
   * @param {Running} running
   */
  setRunning(running) {
    this.running = running;
    const [shown, hidden] = running ? [this.stopButton, this.runButton] : [this.runButton, this.stopButton];
    const hadFocus = document.activeElement === hidden;
    shown.hidden = false;
    hidden.hidden = true;
    if (hadFocus) shown.focus({ preventScroll: true });
    return running;
  }
}

/**
 * @param {number} prompt
 * @param {number} cached
 * @param {number} generated
 */
export function tokenCounts(prompt, cached, generated) {
  return `${prompt} tokens in, ${cached} cached · ${generated} out`;
}
