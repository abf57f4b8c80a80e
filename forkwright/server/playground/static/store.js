// Keeps work in the browser, so that it survives a reload.

import { setText } from "./dom.js";
import { parse } from "./json.js";

const PREFIX = "forkwright.1."; // The number is the version of the stored formats.

/**
 * @template Value
 * @param {string} name
 * @param {Value} fallback
 * @returns {Value}
 */
export function load(name, fallback) {
  try {
    return parse(localStorage.getItem(PREFIX + name) ?? "");
  } catch {
    return fallback;
  }
}

/**
 * @param {string} name
 * @param {unknown} value
 */
export function save(name, value) {
  try {
    localStorage.setItem(PREFIX + name, JSON.stringify(value));
  } catch {
    setText("#storage-error", `The browser's storage is full, so a reload will lose some work (${name}).`);
  }
}

/**
 * Restores a control's value, and saves each change to it.
 * @template {HTMLTextAreaElement | HTMLSelectElement} Control
 * @param {Control} control
 */
export function remembered(control, fallback = "") {
  control.value = load(control.id, fallback);
  for (const type of ["input", "change"])
    control.addEventListener(type, () => save(control.id, control.value));
  return control;
}

/**
 * Sets a control's value as if it had been typed.
 * @param {HTMLTextAreaElement} control
 * @param {string} value
 */
export function fill(control, value) {
  control.value = value;
  control.dispatchEvent(new Event("input", { bubbles: true }));
}
