// A streamed reply from the chat route.

import { stream } from "./api.js";
import { tokenCounts } from "./runner.js";

/**
 * @typedef {{id: string, type: "function", function: {name: string, arguments: string}}} ToolCall
 * @typedef {{role: string, content: any, reasoning?: string, tool_calls?: ToolCall[], tool_call_id?: string}} Message
 * @typedef {{confidence: number | null, overruled: boolean, span: [number, number] | null}} FieldDetails
 * @typedef {{finish_reason: string, confidence?: number, fields?: Record<string, FieldDetails>}} Ending
 */

/**
 * @param {object} request
 * @param {AbortSignal} signal
 * @param {(reply: Message) => void} onProgress It gets the same object each time, as that grows.
 */
export async function complete(request, signal, onProgress) {
  /** @type {Message} */
  const reply = { role: "assistant", content: "" };
  /** @type {Ending} */
  let ending = { finish_reason: "" };
  let status = "";
  const body = { ...request, stream_options: { include_usage: true } };
  for await (const { choices, usage } of stream("v1/chat/completions", body, signal)) {
    for (const choice of choices) {
      extend(reply, choice.delta);
      onProgress(reply);
      if (choice.finish_reason) ending = choice;
    }
    if (usage) {
      status = tokenCounts(
        usage.prompt_tokens,
        usage.prompt_tokens_details.cached_tokens,
        usage.completion_tokens,
      );
    }
  }
  return { reply, ending, status };
}

/**
 * @param {Message} reply
 * @param {any} delta
 */
function extend(reply, delta) {
  reply.content += delta.content ?? "";
  if (delta.reasoning) reply.reasoning = (reply.reasoning ?? "") + delta.reasoning;
  for (const { index, ...call } of delta.tool_calls ?? []) {
    reply.tool_calls ??= [];
    const begun = reply.tool_calls[index];
    if (begun) begun.function.arguments += call.function.arguments;
    else reply.tool_calls[index] = call;
  }
}
