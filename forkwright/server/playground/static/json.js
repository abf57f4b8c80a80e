// JSON that may be unfinished, and places in it.

/** @typedef {(string | number)[]} Path */

const TOKEN = /"(?:[^"\\]|\\u[\da-f]{4}|\\[^u])*"?|[[\]{}:,]|[^\s[\]{}:,"]+/gi;
const RawJSON = /** @type {any} */ (JSON);

/**
 * As `JSON.parse`, but integers too long for a double keep their digits, where the browser can do that.
 * @param {string} text
 * @returns {any}
 */
export function parse(text) {
  return RawJSON.parse(
    text,
    (/** @type {string} */ _, /** @type {any} */ value, /** @type {any} */ context) =>
      context && Number.isInteger(value) && !Number.isSafeInteger(value)
        ? RawJSON.rawJSON(context.source)
        : value,
  );
}

/** @param {unknown} value */
export function pretty(value) {
  return JSON.stringify(value, null, 2);
}

/**
 * Each value that has no parts, and each key, with its path and its place in the text.
 * @param {string} text
 */
function* tokens(text) {
  /** @type {Path} */
  const path = [];
  let previous = "";
  for (const { 0: token, index } of text.matchAll(TOKEN)) {
    const last = path.length - 1;
    const isKey = token[0] === '"' && typeof path[last] === "string" && "{,".includes(previous);
    if (token === "{" || token === "[") path.push(token === "{" ? "" : 0);
    else if (token === "}" || token === "]") {
      path.pop();
      if ("{[".includes(previous)) yield { path: [...path], index, token: previous + token, isKey };
    } else if (token === ",") {
      if (typeof path[last] === "number") path[last] += 1;
    } else if (token !== ":") {
      if (isKey) path[last] = attempt(token) ?? "";
      yield { path: [...path], index, token, isKey };
    }
    previous = token;
  }
}

/**
 * The values without parts that unfinished JSON has so far. A string counts from its first quote.
 * @param {string} text
 * @returns {{path: Path, value: any}[]}
 */
export function leaves(text) {
  return [...tokens(text)]
    .filter(({ isKey }) => !isKey)
    .map(({ path, token }) => ({ path, value: attempt(token) }))
    .filter(({ value }) => value !== undefined);
}

/**
 * Where the key at a JSON pointer stands in the text, or else the nearest key that holds it.
 * @param {string} text
 * @param {string} pointer
 * @returns {[number, number] | undefined}
 */
export function locate(text, pointer) {
  const holders = [...tokens(text)].filter(
    ({ path, isKey }) => isKey && `${pointer}/`.startsWith(`${pointerOf(path)}/`),
  );
  const key = holders.at(-1);
  return key && [key.index, key.index + key.token.length];
}

/** @param {Path} path */
export function pointerOf(path) {
  return path.map((step) => `/${String(step).replaceAll("~", "~0").replaceAll("/", "~1")}`).join("");
}

/**
 * A copy of `whole` with `value` at the path.
 * @param {any} whole
 * @param {Path} path
 * @param {unknown} value
 * @returns {any}
 */
export function replaced(whole, [step, ...rest], value) {
  if (step === undefined) return value;
  const part = replaced(whole[step], rest, value);
  return Array.isArray(whole) ? whole.with(Number(step), part) : { ...whole, [step]: part };
}

/** @param {string} token */
function attempt(token) {
  for (const text of [token, `${token}"`]) {
    try {
      return parse(text);
    } catch {}
  }
}
