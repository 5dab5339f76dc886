// Shows the router and its stages as cards, each followed by the link that leaves it.

import { byId, classes, html, show } from "./dom.js";
import { bytes, count, duration, layerRange, percent } from "./format.js";
import { hasOverdueStep, holdupText, slowestOf, stageName, stalledStages } from "./trouble.js";

const STALE_SECONDS = 5; // Timings older than this are shown with their age.

const pill = (state) => html("span", { class: "pill", "data-state": state }, state);
const address = (text) => html("p", { class: "address" }, text.split(/(?=:\d+$)/).map((x) => html("span", {}, x)));
const aside = (text) => html("span", { class: "aside quiet" }, ` · ${text}`);
const device = (each) => [each.device, each.device_description].filter(Boolean).join(" · ");
const hasSeveralRanks = (stage) => stage.ranks.length > 1;
const isBetweenRings = (status) => Boolean(status.error) || status.state === "changing";
const meter = (label, value, max) => html("progress", { value, max, "aria-label": label });

/** Returns one row of a card, or nothing if the value is missing. */
const fact = (name, ...value) =>
  value[0] ? [html("dt", {}, name), html("dd", { "data-fact": name.toLowerCase() }, ...value)] : [];

/** Sums up what a stage computes on: its one device, or else as in "8 ranks · NVIDIA A800 · nccl". */
function hardware(stage) {
  if (!hasSeveralRanks(stage)) return device(stage);
  const kinds = new Set(stage.ranks.map((rank) => rank.device_description));
  return [count(stage.ranks.length, "rank"), ...kinds, stage.collectives].filter(Boolean).join(" · ");
}

/** Sums up a stage's backends: "cpu" if every layer has the same one, or else as in "flash_attn ×6, triton ×2". */
function backends(byLayer) {
  const layers = Object.values(byLayer);
  const names = [...new Set(layers)];
  const tally = (name) => `${name} ×${layers.filter((each) => each === name).length}`;
  return names.length > 1 ? names.map(tally).join(", ") : names[0];
}

function loading({ phase, done_bytes: done, total_bytes: total }) {
  return html("p", { class: "loading" }, `${phase} ${bytes(done)} of ${bytes(total)}`, meter(phase, done, total));
}

function cacheUse({ held_bytes: held, bytes: size }) {
  return size ? [`${percent(held / size)} of ${bytes(size)}`, meter("Cache in use", held, size)] : [];
}

function holdupNote(stage) {
  const seconds = Math.floor(stage.holdup.seconds);
  return html("p", { class: "error" }, `It ${holdupText(stage)} (${duration(seconds)} so far).`);
}

/** Lists the ranks of a stage, each with its weights and the share of the compute time that it spent in collectives. */
function rankTable({ ranks, layers, collectives, compute_seconds: computed }) {
  const isEstimate = collectives === "nccl";
  // An estimate may be too high, and a rank counts a step a moment before its stage does.
  const share = (seconds) => `${isEstimate ? "~" : ""}${percent(Math.min(1, seconds / computed))}`;
  const headings = ["Rank", "Weights", "Collectives"].map((text) => html("th", { scope: "col" }, text));
  const rows = ranks.map((rank) =>
    html(
      "tr",
      {},
      html("th", { scope: "row", title: device(rank) }, `${rank.rank}`, aside(rank.device)),
      html("td", {}, layers && bytes(rank.weight_bytes)),
      html("td", {}, computed > 0 && share(rank.collective_seconds)),
    ),
  );
  const caption = isEstimate ? "Share of compute time, estimated from timings at start-up" : "Share of compute time";
  return html(
    "table",
    { class: "ranks" },
    computed > 0 && html("caption", { class: "quiet" }, caption),
    html("thead", { class: "quiet" }, html("tr", {}, headings)),
    html("tbody", {}, rows),
  );
}

function stageCard(stage, layerCount, pace, slowest) {
  const { layers, cache, holdup } = stage;
  const ownState = stage.leaving ? "leaving" : stage.state;
  const state = holdup ? "stalled" : ownState;
  const facts = [
    fact("Layers", layers && layerRange(layers, layerCount)),
    fact("Weights", layers && bytes(stage.weight_bytes)),
    fact("Backend", backends(stage.backends)),
    fact("Step", pace && duration(pace.seconds), pace && aside(`${percent(pace.busy)} busy`)),
    fact("Cache", ...(cache ? cacheUse(cache) : [])),
  ];
  return html(
    "article",
    { class: classes("card stage", slowest && "slowest"), "data-state": state },
    html("header", {}, html("h3", {}, `Stage ${stage.rank}`), pill(state)),
    address(stage.address),
    html("p", { class: "quiet", "data-fact": "device" }, hardware(stage)),
    html("dl", {}, ...facts),
    hasSeveralRanks(stage) && rankTable(stage),
    stage.progress && loading(stage.progress),
    stage.state === "waiting" && !stage.error && html("p", { class: "quiet" }, "It has not answered yet."),
    holdup && holdupNote(stage),
    stage.error && html("p", { class: "error" }, `It ${stage.error}`),
  );
}

function routerCard(status) {
  const pages = (status.cache_groups ?? []).map(({ kind, held, cached, pages: total }, _, groups) => {
    const title = `${held} of ${total} pages are held by requests, and ${cached} more are in the prefix cache`;
    return html("span", { title }, percent(held / total), groups.length > 1 && ` (${kind})`);
  });
  const facts = status.requests && [
    fact("In flight", count(status.steps_in_flight, "step")),
    fact("Pages held", ...pages),
    fact("Preempted", `${status.preemptions}`),
    fact("Recoveries", `${status.recoveries}`),
  ];
  return html(
    "article",
    { class: "card router" },
    html("header", {}, html("h3", {}, "Router")),
    address(location.host),
    html("dl", {}, ...(facts ?? [])),
  );
}

/** Draws the arrow from one card to the next, with the time and the bytes that a step takes on it. */
function link(pace, slowest, broken) {
  const labels = pace ? [html("b", {}, duration(pace.seconds)), html("span", {}, bytes(pace.bytes))] : [];
  const name = classes("link", slowest && "slowest", broken && "broken");
  return html("div", { class: name, title: pace?.name ?? "" }, labels);
}

function spare(stage) {
  return html(
    "li",
    {},
    html("b", {}, "Spare"),
    address(stage.address),
    pill(stage.progress?.phase ?? stage.state),
    html("span", { class: stage.error ? "error" : "quiet" }, stage.error ? `It ${stage.error}` : hardware(stage)),
  );
}

/** Returns the line that says what limits the ring: a stage that holds it up, or else the slowest stage or link. */
function verdict(status) {
  const { pace } = status;
  if (isBetweenRings(status)) return [];
  const stalled = stalledStages(status).map(stageName);
  if (stalled.length) return ["Held up by ", html("b", { class: "error" }, stalled.join(" and "))];
  const oldestStep = Math.floor(status.oldest_step_seconds);
  if (hasOverdueStep(status)) return [`A step has been under way for ${duration(oldestStep)}`];
  if (!pace) return [];
  const { name, seconds } = [...pace.stages, ...pace.links].find((part) => part.name === pace.slowest);
  const age = pace.seconds_ago > STALE_SECONDS ? `, as of ${duration(pace.seconds_ago)} ago` : "";
  return ["Slowest: ", html("b", { class: "slowest" }, name), `, at ${duration(seconds)} a step${age}`];
}

/** Fills the Ring panel from /status. */
export function showRing(status) {
  const { stages } = status;
  // Between rings the timings are left out. They are those of the old one, whose stages may have changed places.
  const pace = isBetweenRings(status) ? null : status.pace;
  const isSlowest = (part) => part && part.name === slowestOf(status);
  const isDown = (stage) => ["failed", "waiting"].includes(stage?.state);
  const cards = stages.map((stage, rank) => {
    const part = pace?.stages[rank];
    return stageCard(stage, status.layer_count, part, isSlowest(part));
  });
  const cells = [routerCard(status), ...cards].map((card, index) => {
    const onward = pace?.links[index];
    return html("li", {}, card, link(onward, isSlowest(onward), isDown(stages[index - 1]) || isDown(stages[index])));
  });
  byId("ring").parentElement.style.setProperty("--cards", cells.length);
  show(byId("ring"), cells);
  show(byId("spares"), status.spares.map(spare));
  show(byId("verdict"), verdict(status));
}
