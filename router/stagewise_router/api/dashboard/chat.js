// A conversation with the model, through the same API as any other client.

import { stream } from "./api.js";
import { restoreAttachments, takeAttachments, thumbnail } from "./attachments.js";
import { byId, html, isRepeatClick, show } from "./dom.js";
import { count, duration, rate } from "./format.js";

const AT_END_PIXELS = 40; // A reader who has scrolled up by less than this is still following the reply.
// A reply says that it is waiting once no token has come for this long: soon if the cause is known, and later if not.
const WAIT_WITH_CAUSE_SECONDS = 1;
const WAIT_SECONDS = 3;
const WAIT_CHECK_MS = 250;
// Send and Stop are one button. After it changes, it ignores presses for as long as a double click can take. Such a
// press was aimed at what the button said before.
const SETTLE_MS = 500;

const log = byId("turns");
const input = byId("message");
const button = byId("send");
let messages = [];
let replying = null; // The AbortController of the reply under way.
let failed = null; // The last turn, if it ended in an error.
let trouble = null;
let settling = null; // The timer that runs while the button ignores presses.

/** Tells the chat why no tokens can come, in a sentence, or with null that nothing is known to be wrong. */
export function setTrouble(sentence) {
  trouble = sentence;
}

/** Changes what the button says, and lets it settle. */
function relabel(label) {
  show(button, label);
  button.setAttribute("aria-disabled", true); // Unlike `disabled`, this leaves the keyboard's focus where it is.
  clearTimeout(settling);
  settling = setTimeout(() => {
    settling = null;
    button.removeAttribute("aria-disabled");
  }, SETTLE_MS);
}

/** Makes a change to the log and then scrolls to its end, unless the reader had scrolled up. */
function updateLog(change) {
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < AT_END_PIXELS;
  change();
  if (atEnd) log.scrollTop = log.scrollHeight;
}

/** Adds a question and an empty reply to the log, and returns the turn. */
function addTurn(question, images) {
  const thoughts = html("p", {});
  const summary = html("summary", {}, "Reasoning");
  const reasoning = html("details", { class: "reasoning", open: "", hidden: "" }, summary, thoughts);
  const content = html("p", { class: "content" });
  const waiting = html("p", { class: "waiting", hidden: "" });
  const reply = html("div", { class: "reply", "aria-busy": true }, reasoning, content, waiting);
  const bubble = html("p", { class: "question" }, images.map(thumbnail), question);
  log.append(bubble, reply);
  log.scrollTop = log.scrollHeight;
  return { question, bubble, reply, reasoning, thoughts, content, waiting, heardAt: performance.now() };
}

/** Says under a reply that it is waiting and why, or hides that line while tokens come. */
function showWait({ waiting, heardAt }) {
  const seconds = Math.floor((performance.now() - heardAt) / 1000);
  updateLog(() => {
    waiting.hidden = seconds < (trouble ? WAIT_WITH_CAUSE_SECONDS : WAIT_SECONDS);
    waiting.classList.toggle("troubled", Boolean(trouble));
    show(waiting, `Waiting for ${duration(seconds)}. `, trouble);
  });
}

/** Streams the reply into the turn, and returns a line that gives its length and speed. */
async function receive(turn, conversation, signal) {
  const body = { messages: conversation, stream: true, stream_options: { include_usage: true } };
  const askedAt = performance.now();
  let firstTokenAt, tokens, cutShort;
  for await (const { choices: [choice], usage } of stream("v1/chat/completions", body, signal)) {
    tokens = usage?.completion_tokens;
    if (!choice) continue;
    turn.heardAt = performance.now();
    firstTokenAt ??= turn.heardAt;
    cutShort = choice.finish_reason === "length";
    const { content, reasoning } = choice.delta;
    updateLog(() => {
      if (content) turn.content.append(content);
      if (reasoning) turn.thoughts.append(reasoning);
      turn.reasoning.hidden = !turn.thoughts.hasChildNodes();
    });
  }
  const seconds = (performance.now() - askedAt) / 1000;
  const notes = [count(tokens, "token")];
  if (tokens > 1) notes.push(`${rate(tokens / seconds)} tokens/s`);
  notes.push(`first token after ${duration((firstTokenAt - askedAt) / 1000)}`);
  if (cutShort) notes.push("stopped at the length limit");
  return notes.join(" · ");
}

/** Returns the content of a user's message, which is a list of parts only if it has images. */
function contentOf(question, images) {
  if (!images.length) return question;
  const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return question ? [...parts, { type: "text", text: question }] : parts;
}

/** Sends a question, and shows the reply or the error. Only a turn that did not fail joins the conversation. */
async function ask(question, images) {
  if (question === failed?.question) {
    // This is a retry, which takes the failed turn's place.
    failed.bubble.remove();
    failed.reply.remove();
  }
  failed = null;
  const conversation = messages; // "New chat" may replace `messages` meanwhile.
  const turn = addTurn(question, images);
  const asked = { role: "user", content: contentOf(question, images) };
  const waitCheck = setInterval(showWait, WAIT_CHECK_MS, turn);
  let ending;
  replying = new AbortController();
  relabel("Stop");
  try {
    ending = html("p", { class: "note quiet" }, await receive(turn, [...conversation, asked], replying.signal));
  } catch (error) {
    if (replying.signal.aborted) {
      ending = html("p", { class: "note quiet" }, "Stopped");
    } else {
      ending = html("p", { class: "error" }, error.message);
      failed = turn;
      input.value ||= question; // The question goes back into the box, ready to be sent again.
      restoreAttachments(images);
    }
  }
  clearInterval(waitCheck);
  // An unanswered question is left out: many templates insist that the roles alternate.
  const content = turn.content.textContent;
  if (content && !failed) conversation.push(asked, { role: "assistant", content });
  updateLog(() => turn.waiting.replaceWith(ending));
  turn.reply.removeAttribute("aria-busy");
  replying = null;
  relabel("Send");
}

function sendDraft() {
  const question = input.value.trim();
  input.value = "";
  const images = takeAttachments();
  if (question || images.length) ask(question, images);
}

button.addEventListener("click", (event) => {
  if (settling || isRepeatClick(event)) return;
  if (replying) replying.abort();
  else sendDraft();
});
input.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  // A quick failure puts the question back into the box before the second of two presses.
  const justFailed = settling && input.value === failed?.question;
  if (!replying && !justFailed && !event.repeat) sendDraft();
});
byId("new-chat").addEventListener("click", () => {
  replying?.abort();
  messages = [];
  takeAttachments();
  log.replaceChildren();
  input.focus();
});
