// The form that adds and drains hosts. The cluster token stays in its field, and is never stored.

import { postWithToken } from "./api.js";
import { byId, html, show } from "./dom.js";

const WORDS = {
  add: { doing: "Adding", done: "is in the ring" },
  drain: { doing: "Draining", done: "is drained, and can be stopped" },
};

const form = byId("host-form");

function showOutcome(text, isError) {
  byId("host-outcome").className = isError ? "error" : "quiet";
  show(byId("host-outcome"), text);
}

function setBusy(isBusy) {
  for (const button of form.querySelectorAll("button")) button.disabled = isBusy;
}

/** Shows the change that is under way and the drained hosts, and offers every known address in the form. */
export function showHosts({ change, drained, stages, spares }) {
  const sentences = [change && `The router is ${change}.`, drained.length && `Drained: ${drained.join(", ")}.`];
  show(byId("change"), sentences.filter(Boolean).join(" "));
  const addresses = [...[...stages, ...spares].map((each) => each.address), ...drained];
  show(byId("host-addresses"), addresses.map((value) => html("option", { value })));
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const action = event.submitter.value;
  const address = byId("host-address").value.trim();
  setBusy(true);
  showOutcome(`${WORDS[action].doing} ${address}…`, false);
  try {
    await postWithToken(`cluster/${action}`, { address }, byId("host-token").value.trim());
    showOutcome(`${address} ${WORDS[action].done}.`, false);
  } catch (error) {
    showOutcome(error.message, true);
  }
  setBusy(false);
});
