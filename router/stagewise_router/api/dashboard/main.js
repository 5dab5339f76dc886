// Polls the router, and hands what it says to each panel.

import { get, hasKey, setKey } from "./api.js";
import { setImageLimit } from "./attachments.js";
import { setTrouble } from "./chat.js";
import { byId, show } from "./dom.js";
import { showEvents } from "./events.js";
import { showFigures } from "./figures.js";
import { count, duration } from "./format.js";
import { showHosts } from "./hosts.js";
import { showRing } from "./ring.js";
import { showTimeline } from "./timeline.js";
import { troubleOf } from "./trouble.js";

const POLL_MS = 1000;
const OLD_SECONDS = 3; // Once the status on show is older than this, the header gives its age.
// The banner for each state of the router. There is none while it is serving.
const NOTICES = {
  starting: () => "Starting. Requests are refused until every stage has loaded its layers.",
  stalled: (trouble) => `${trouble} Requests wait until it goes on, or until the router starts a recovery.`,
  changing: () => "The ring is changing its hosts. Requests wait while the stages load their new layers.",
  recovering: (trouble) => `${trouble} Requests wait while it recovers.`,
  failed: (trouble) => `${trouble} Requests are refused until it recovers.`,
  draining: () => "Shutting down. Open requests may finish, and new ones are refused.",
};

const main = document.querySelector("main");
const unlock = byId("unlock");
let timer;
let polling = false;
let statusAskedAt = 0; // When the page asked for the status that it shows.

/** Updates the page's title, header and banner. */
function showState(state, notice, model = byId("model").textContent) {
  document.body.dataset.state = state;
  document.title = `${state === "serving" ? model : state} · Stagewise`;
  show(byId("model"), model);
  show(byId("state"), state);
  show(byId("notice"), notice);
}

function showStatus(status) {
  main.hidden = false;
  const trouble = troubleOf(status);
  const state = trouble && status.state === "serving" ? "stalled" : status.state;
  showState(state, NOTICES[state]?.(trouble), status.model);
  setTrouble(trouble);
  setImageLimit(status.images_per_prompt);
  const context = status.max_model_len && `context of ${count(status.max_model_len, "token")}`;
  show(byId("about"), [status.dtype, context, `v${status.version}`].filter(Boolean).join(" · "));
  showFigures(status);
  showRing(status);
  showHosts(status);
  showTimeline(status);
  showEvents(status.events);
}

/** Gives the age of what the page shows, if a slow link or a silent router has let it grow old. */
function showAge() {
  const seconds = Math.floor((Date.now() - statusAskedAt) / 1000);
  show(byId("age"), !main.hidden && seconds > OLD_SECONDS && `as of ${duration(seconds)} ago`);
}

/** Hides the panels, and shows the form for the API key. */
function askForKey() {
  showState("locked", "", "");
  show(byId("about"));
  show(byId("key-error"), hasKey() && "The router refused that key.");
  setKey(null);
  main.hidden = true;
  unlock.hidden = false;
  byId("key").focus();
}

/** Fetches the status once, and shows it or the reason why that failed. */
async function refresh() {
  const askedAt = Date.now();
  let status;
  try {
    status = await get("status");
  } catch (error) {
    if (error.status === 401) return askForKey();
    const stale = main.hidden ? "" : " The panels below show the router's last answer.";
    setTrouble(error.message);
    return showState("unreachable", `${error.message} Trying again.${stale}`);
  }
  statusAskedAt = askedAt;
  showStatus(status);
  showAge();
}

/** Refreshes now and then every POLL_MS, except while the tab is hidden or the page waits for a key. */
async function poll() {
  clearTimeout(timer);
  if (polling || document.hidden || !unlock.hidden) return;
  polling = true;
  try {
    await refresh();
  } finally {
    polling = false;
    timer = setTimeout(poll, POLL_MS);
  }
}

unlock.addEventListener("submit", (event) => {
  event.preventDefault();
  setKey(byId("key").value.trim());
  unlock.reset();
  unlock.hidden = true;
  poll();
});
document.addEventListener("visibilitychange", poll);
setInterval(showAge, POLL_MS);
poll();
