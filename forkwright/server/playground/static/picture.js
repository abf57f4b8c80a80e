// A picture that is chosen, dropped or pasted.

import { element, find, setText } from "./dom.js";
import { load, save } from "./store.js";

// A larger file is scaled down, so that it fits the browser's storage and the server's limit on bodies.
const MAX_BYTES = 1_000_000;
const MAX_SIDE = 2048;

export class Picture {
  /**
   * @param {string} name The page has the elements NAME-picture, for the button, and NAME-preview.
   * @param {HTMLElement} target Where pictures may be dropped.
   * @param {string} errors The selector of the place for errors.
   */
  constructor(name, target, errors, onChange = () => {}) {
    this.name = name;
    this.errors = errors;
    this.onChange = onChange;
    this.url = load(`${name}-picture`, "");
    const input = element("input", { type: "file", accept: "image/*", hidden: true });
    input.onchange = () => this.read(input.files?.[0]).then(() => Object.assign(input, { value: "" }));
    const button = element("button", { type: "button", onclick: () => input.click() }, "Picture…");
    find(`#${name}-picture`, HTMLElement).append(button, input);
    target.addEventListener("dragover", (event) => event.preventDefault());
    target.addEventListener("drop", (event) => this.take(event, event.dataTransfer));
    target.addEventListener("paste", (event) => this.take(event, event.clipboardData));
    this.show();
  }

  /** @param {string} url */
  set(url) {
    this.url = url;
    save(`${this.name}-picture`, url);
    this.show();
    this.onChange();
  }

  /**
   * @param {Event} event
   * @param {DataTransfer | null} data
   */
  take(event, data) {
    // Office programs put a picture of copied text on the clipboard too.
    if (!data?.files.length || (event.type === "paste" && data.getData("text/rtf"))) return;
    event.preventDefault();
    this.read(data.files[0]);
  }

  /** @param {File | undefined} file */
  async read(file) {
    if (!file) return;
    try {
      this.set(await dataUrl(file));
      setText(this.errors, "");
    } catch {
      setText(this.errors, `${file.name} is not a picture that this browser can read.`);
    }
  }

  show() {
    const remove = element("button", { type: "button", onclick: () => this.set("") }, "Remove");
    const preview = this.url && [element("img", { src: this.url, alt: "Your picture" }), remove];
    const children = preview ? [element("div", { className: "preview" }, ...preview)] : [];
    find(`#${this.name}-preview`, HTMLElement).replaceChildren(...children);
  }
}

/**
 * A message's content, in the form of the chat route.
 * @param {string} url
 * @param {string} text
 */
export function withPicture(url, text) {
  return url
    ? [
        { type: "image_url", image_url: { url } },
        { type: "text", text },
      ]
    : text;
}

/**
 * @param {File} file
 * @returns {Promise<string>}
 */
async function dataUrl(file) {
  const bitmap = await createImageBitmap(file);
  if (file.size <= MAX_BYTES && /png|jpeg|webp/.test(file.type)) {
    const reader = new FileReader();
    await new Promise((onload, onerror) => Object.assign(reader, { onload, onerror }).readAsDataURL(file));
    return String(reader.result);
  }
  const scale = Math.min(1, MAX_SIDE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [Math.ceil(bitmap.width * scale), Math.ceil(bitmap.height * scale)];
  const canvas = element("canvas", { width, height });
  const context = canvas.getContext("2d");
  if (context) context.fillStyle = "white";
  context?.fillRect(0, 0, width, height);
  context?.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.9);
}
