// Requests to the server. Paths are relative, so that the page also works behind a proxy's prefix.

import { parse } from "./json.js";

/** Dispatches "unauthorized", "offline" and "online", so that the page can ask for a key or say so. */
export const connection = new EventTarget();

export class ApiError extends Error {
  /** @param {{message: string, kind?: string, param?: string, attributes?: {pointer?: string}}} error */
  constructor(error) {
    super(error.message);
    this.kind = error.kind;
    this.param = error.param ?? "";
    this.pointer = error.attributes?.pointer;
  }
}

/** The key lasts as long as the tab. */
export const apiKey = {
  get: () => sessionStorage.getItem("forkwright.key"),
  /** @param {string} key */
  set: (key) => sessionStorage.setItem("forkwright.key", key),
};

/**
 * @param {string} path
 * @returns {Promise<any>}
 */
export async function get(path) {
  return parse(await (await send(path, {})).text());
}

/**
 * Yields the data of each server-sent event.
 * @param {string} path
 * @param {object} body
 * @param {AbortSignal} signal
 * @returns {AsyncGenerator<any>}
 */
export async function* stream(path, body, signal) {
  const response = await send(path, {
    method: "POST",
    body: JSON.stringify({ ...body, stream: true }),
    signal,
  });
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (reader) {
    const { value, done } = await reader.read().catch((error) => lost(error));
    if (done) break;
    const events = (unfinished + value).split("\n\n");
    unfinished = events.pop() ?? "";
    for (const data of events.map((event) => event.replace(/^data: /, ""))) {
      if (data === "[DONE]") return;
      const event = parse(data);
      if (event.error) throw new ApiError(event.error);
      yield event;
      if (event.kind === "result") return;
    }
  }
  lost(null);
}

/**
 * @param {string} path
 * @param {RequestInit} options
 */
async function send(path, options) {
  const key = apiKey.get();
  // A header's value is bytes, each given as one character.
  const bytes = String.fromCharCode(...new TextEncoder().encode(key ?? ""));
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${bytes}` }) };
  const response = await fetch(path, { ...options, headers }).catch((error) => lost(error));
  connection.dispatchEvent(new Event(response.status === 401 ? "unauthorized" : "online"));
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new ApiError(body?.error ?? { message: `The server answered with status ${response.status}.` });
}

/**
 * @param {unknown} error
 * @returns {never}
 */
function lost(error) {
  if (error instanceof DOMException && error.name === "AbortError") throw error;
  connection.dispatchEvent(new Event("offline"));
  throw new ApiError({ message: "The connection to the server was lost." });
}
