// The form on /docs that sends a request to one route, and shows the reply as it arrives.

import { html } from "./dom.js";

const HELLO = [{ role: "user", content: "Hello" }];
const EXAMPLE_BODIES = {
  "/v1/completions": { prompt: "Once upon a time", max_tokens: 16 },
  "/v1/chat/completions": { messages: HELLO, max_tokens: 16 },
  "/v1/responses": { input: "Hello", max_output_tokens: 16 },
  "/v1/responses/input_tokens": { input: "Hello" },
  "/v1/messages": { messages: HELLO, max_tokens: 16 },
  "/v1/messages/count_tokens": { messages: HELLO },
  "/tokenize": { prompt: "Hello" },
  "/detokenize": { tokens: [100, 101] },
};

async function showReply(response, output) {
  output.textContent = `HTTP ${response.status}\n`;
  if (response.headers.get("Content-Type") === "application/json") {
    output.append(JSON.stringify(await response.json(), null, 2));
    return;
  }
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let part = await reader.read(); !part.done; part = await reader.read()) output.append(part.value);
}

/** Returns the form for a route. `readKey` returns the API key, or an empty string. */
export function trialForm(method, path, readKey) {
  const target = html("input", { "aria-label": "Path", value: path, required: "", pattern: "/.*" });
  const example = JSON.stringify(EXAMPLE_BODIES[path] ?? {}, null, 2);
  const body = method === "POST" ? html("textarea", { "aria-label": "Body", rows: 9 }, example) : null;
  const send = html("button", { class: "primary" }, "Send");
  const output = html("pre", { "aria-label": "Reply", tabindex: 0 });
  const form = html("form", {}, target, body, send, output);
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    send.disabled = true;
    output.textContent = "";
    const key = readKey();
    const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
    try {
      // The path is relative, so the page works behind a proxy's prefix.
      await showReply(await fetch(`.${target.value}`, { method, headers, body: body?.value }), output);
    } catch (error) {
      output.append(`\nNo whole reply came (${error.message}). Check the key, and that the router is running.`);
    }
    send.disabled = false;
  });
  return form;
}
