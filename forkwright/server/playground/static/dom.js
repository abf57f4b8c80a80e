// Building pages. Strings only ever become text nodes.

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<HTMLElementTagNameMap[Tag]>} properties
 * @param {(Node | string | null | false | undefined)[]} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function element(tag, properties = {}, ...children) {
  const node = document.createElement(tag);
  Object.assign(node, properties);
  for (const child of children) if (child) node.append(child);
  return node;
}

/**
 * @template {Element} Kind
 * @param {string} selector
 * @param {new () => Kind} kind
 * @param {ParentNode} parent
 */
export function find(selector, kind, parent = document) {
  const node = parent.querySelector(selector);
  if (!(node instanceof kind)) throw new Error(`The page has no ${selector}`);
  return node;
}

/**
 * @param {string} selector
 * @param {string} text
 */
export function setText(selector, text) {
  find(selector, HTMLElement).textContent = text;
}

/** @param {unknown} error */
export function messageOf(error) {
  return error instanceof Error ? error.message : String(error);
}

/** @param {number} share */
export function percent(share) {
  return `${Math.round(100 * share)}%`;
}
