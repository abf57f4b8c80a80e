// The Chat view. Whoever is chatting plays the tools, and types their results.

import { ApiError } from "./api.js";
import { complete } from "./completion.js";
import { element, find, messageOf, setText } from "./dom.js";
import { parse } from "./json.js";
import { Picture, withPicture } from "./picture.js";
import { Runner } from "./runner.js";
import { SAMPLE_TOOLS } from "./samples.js";
import { fill, load, remembered, save } from "./store.js";

/** @typedef {import("./completion.js").Message} Message */

const MAX_TOKENS = 2048;

const form = find("#chat-form", HTMLFormElement);
const input = remembered(find("#message", HTMLTextAreaElement));
const system = remembered(find("#system", HTMLTextAreaElement));
const tools = remembered(find("#tools", HTMLTextAreaElement));
const log = find("#messages", HTMLElement);
const picture = new Picture("message", find("#chat-view", HTMLElement), "#chat-error");
const runner = new Runner(form, send, showError);
const placeholder = input.placeholder;
let messages = load("messages", /** @type {Message[]} */ ([]));

/** The first call of the last reply that has no result yet. */
function awaitedCall() {
  const last = messages.findLastIndex(({ role }) => role !== "tool");
  return messages[last]?.tool_calls?.[messages.length - 1 - last];
}

/** @param {AbortSignal} signal */
async function send(signal) {
  for (const name of ["chat", "tools"]) setText(`#${name}-error`, "");
  const [earlier, text, url, call] = [messages, input.value, picture.url, awaitedCall()];
  if (!text.trim() && !url) return "";
  const offered = tools.value.trim() ? parse(tools.value) : undefined;
  const content = withPicture(url, text);
  setMessages([
    ...messages,
    call ? { role: "tool", tool_call_id: call.id, content } : { role: "user", content },
  ]);
  fill(input, "");
  picture.set("");
  if (awaitedCall()) return "";
  const asked = messages;
  try {
    return await receiveReply(offered, signal);
  } finally {
    // A message that got no reply goes back into the box.
    if (messages === asked) {
      setMessages(earlier);
      fill(input, text + input.value);
      picture.set(url);
    }
  }
}

/**
 * @param {unknown} offered
 * @param {AbortSignal} signal
 */
async function receiveReply(offered, signal) {
  const asked = messages;
  const opening = system.value.trim() ? [{ role: "system", content: system.value }] : [];
  const request = { messages: [...opening, ...asked], tools: offered, max_tokens: MAX_TOKENS };
  const node = log.appendChild(element("div"));
  /** @type {Message | undefined} */
  let kept;
  try {
    const { reply, ending, status } = await complete(request, signal, (reply) => {
      // Unfinished calls could not be sent back.
      if (reply.content || reply.reasoning) kept = { ...reply, tool_calls: undefined };
      following(() => node.replaceChildren(render(reply, true)));
    });
    if (ending.finish_reason !== "length") kept = reply;
    return ending.finish_reason === "length" ? `${status} · cut off` : status;
  } finally {
    if (kept && messages === asked) setMessages([...asked, kept]);
  }
}

/** @param {unknown} error */
function showError(error) {
  const isTools =
    error instanceof SyntaxError ||
    (error instanceof ApiError && (error.kind === "GrammarError" || error.param.startsWith("tools")));
  setText(isTools ? "#tools-error" : "#chat-error", messageOf(error));
  if (isTools) {
    find("#chat-view details", HTMLDetailsElement).open = true;
    tools.focus();
  }
}

/** @param {Message[]} next */
function setMessages(next) {
  messages = next;
  save("messages", messages);
  following(() => log.replaceChildren(...messages.map((message) => render(message))));
  const call = awaitedCall();
  input.placeholder = call ? `Type the result of ${call.function.name}.` : placeholder;
}

/** @param {Message} message */
function render({ role, content, reasoning, tool_calls = [] }, isStreaming = false) {
  const parts = typeof content === "string" ? [{ text: content }] : content;
  const summary = element("summary", {}, "Reasoning");
  const thought = element("div", { className: "text" }, reasoning);
  return element(
    "div",
    { className: `message stack ${role}` },
    reasoning &&
      element("details", { className: "reasoning", open: isStreaming && !content }, summary, thought),
    ...parts.map((/** @type {any} */ { text, image_url }) =>
      image_url
        ? element("img", { src: image_url.url, alt: "Your picture" })
        : element(
            role === "tool" ? "pre" : "div",
            { className: "text" },
            role === "tool" ? `→ ${text}` : text,
          ),
    ),
    ...tool_calls.map((call) =>
      element("pre", { className: "call" }, `${call.function.name}(${call.function.arguments})`),
    ),
  );
}

/**
 * Keeps the end of the page in view through a change, unless the reader has scrolled up.
 * @param {() => void} change
 */
function following(change) {
  const page = document.documentElement;
  const isAtEnd = page.scrollHeight - page.scrollTop - page.clientHeight < 60;
  change();
  if (isAtEnd && log.checkVisibility()) page.scrollTop = page.scrollHeight;
}

input.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  runner.run();
};
find("#sample-tool", HTMLElement).onclick = () => fill(tools, SAMPLE_TOOLS);
find("#new-chat", HTMLElement).onclick = () => {
  runner.stop();
  setMessages([]);
  setText("#chat-error", "");
  input.focus();
};
setMessages(messages);
