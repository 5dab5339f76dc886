// Talks to the router. Paths are relative, so the page works behind a proxy's prefix.

const KEY_ITEM = `stagewise-key:${location.pathname}`;
// A router that sends nothing for this long is unreachable. A whole answer may take longer, as it does on a slow link.
const SILENCE_SECONDS = 10;
// The browser's own words for these failures, such as "Failed to fetch", name neither the router nor a cause.
const OFFLINE = "This device is offline.";
const NO_CONNECTION = "The router cannot be reached. It may have stopped, or the network may be down.";
const CUT_OFF = "The connection to the router broke before the answer was complete.";
const SILENT = `The router has sent nothing for ${SILENCE_SECONDS} s. It may be frozen, or the network may be down.`;
const NOT_THE_ROUTER = "Something other than the router answered, such as a proxy's or a network's sign-in page.";

let key = null;
try {
  key = sessionStorage.getItem(KEY_ITEM);
} catch {
  // Storage is blocked, so the key lasts only until a reload.
}

export const hasKey = () => Boolean(key);

/** Keeps the API key until the tab closes. A null value forgets it. */
export function setKey(value) {
  key = value;
  try {
    if (value) sessionStorage.setItem(KEY_ITEM, value);
    else sessionStorage.removeItem(KEY_ITEM);
  } catch {
    // Storage is blocked, so the key lasts only until a reload.
  }
}

/** Fetches with the API key. A refusal throws an error that has the router's message and the HTTP status. */
async function request(path, options) {
  const headers = { ...(key && { Authorization: `Bearer ${key}` }), ...options.headers };
  const response = await fetch(path, { ...options, headers, cache: "no-store" }).catch(() => {
    throw new Error(navigator.onLine ? NO_CONNECTION : OFFLINE);
  });
  if (response.ok) return response;
  const { status } = response;
  const body = await response.json().catch(() => null); // A proxy's error page is not JSON.
  const message = body?.error?.message ?? `The router, or a proxy in front of it, answered with HTTP error ${status}.`;
  throw Object.assign(new Error(message), { status });
}

/** Yields a response's text, piece by piece as it arrives. */
async function* piecesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  try {
    for (let part = await reader.read(); !part.done; part = await reader.read()) yield part.value;
  } catch {
    throw new Error(CUT_OFF);
  }
}

function parse(text) {
  try {
    return JSON.parse(text);
  } catch {
    throw new Error(NOT_THE_ROUTER);
  }
}

/** Returns the JSON that a route answers with. */
export async function get(path) {
  const silence = new AbortController();
  const startTimer = () => setTimeout(() => silence.abort(), 1000 * SILENCE_SECONDS);
  let timer = startTimer();
  try {
    let text = "";
    for await (const piece of piecesOf(await request(path, { signal: silence.signal }))) {
      text += piece;
      clearTimeout(timer);
      timer = startTimer();
    }
    return parse(text);
  } catch (error) {
    throw silence.signal.aborted ? new Error(SILENT) : error;
  } finally {
    clearTimeout(timer);
  }
}

/** Sends JSON with the cluster token in place of the API key, and returns the answer, however long that takes. */
export async function postWithToken(path, body, token) {
  const headers = { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) };
  const response = await request(path, { method: "POST", headers, body: JSON.stringify(body) });
  let text = "";
  for await (const piece of piecesOf(response)) text += piece;
  return parse(text);
}

/** Yields the server-sent events of a streamed reply. */
export async function* stream(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  const response = await request(path, { method: "POST", headers, body: JSON.stringify(body), signal });
  if (!response.headers.get("Content-Type")?.startsWith("text/event-stream")) throw new Error(NOT_THE_ROUTER);
  let partialLine = "";
  let complete = false;
  for await (const piece of piecesOf(response)) {
    const lines = (partialLine + piece).split("\n");
    partialLine = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      complete = line === "data: [DONE]";
      if (complete) break;
      const event = parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  if (!complete) throw new Error(CUT_OFF);
}
