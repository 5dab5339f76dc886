// Shows throughput and latency. The router reports only the present, so the history is what this page has seen.

import { byId, html, show, svg } from "./dom.js";
import { duration, rate } from "./format.js";

const HISTORY_SECONDS = 60; // How far back a sparkline reaches.
const GAP_SECONDS = 5; // Samples further apart than this are not joined: the tab was hidden, or the router away.
// A sparkline's own coordinates. Its line stays a little inside the box, so that the stroke is not clipped.
const WIDTH = 100;
const HEIGHT = 24;
const ZERO_Y = 23;
const PEAK_Y = 2;

const throughput = (label, period, value) => ({ label, period, value, text: rate(value), note: "tokens/s" });

const latency = (label, period, percentiles) => ({
  label,
  period,
  value: percentiles?.p50,
  text: percentiles ? duration(percentiles.p50) : "–",
  note: percentiles ? `median, p99 ${duration(percentiles.p99)}` : "none",
});

const tokensPerTrip = (period, value, drafter) => ({
  label: "Tokens a trip",
  period,
  value: value ?? undefined,
  text: value?.toFixed(2) ?? "–",
  note: drafter ? `with a ${drafter}` : "with no draft model",
});

/** Returns each tile's figure, with the period that it covers. */
function figuresOf({ traffic, speculation, requests: { running = 0, waiting = 0 } = {} }) {
  const period = `last ${duration(traffic.window_seconds)}`;
  return [
    throughput("Output", period, traffic.output_tokens_per_second),
    throughput("Prompt", period, traffic.prompt_tokens_per_second),
    latency("First token", period, traffic.first_token_seconds),
    latency("Token gap", period, traffic.token_gap_seconds),
    tokensPerTrip(period, traffic.tokens_per_trip, speculation?.drafter),
    { label: "Requests", period: "now", value: running, text: `${running}`, note: `running, ${waiting} waiting` },
  ];
}

let history = [];

/** Splits one figure's history into runs without a gap, so that no line crosses a time that has no samples. */
function stretches(index) {
  const found = [];
  let previous = -Infinity;
  for (const { time, values } of history.filter((sample) => sample.values[index] !== undefined)) {
    if (time - previous > GAP_SECONDS) found.push([]);
    found.at(-1).push({ time, value: values[index] });
    previous = time;
  }
  return found;
}

/** Draws one figure's history, scaled to its own peak. */
function sparkline(index, now) {
  const peak = Math.max(...history.map(({ values }) => values[index] ?? 0)) || 1;
  const span = Math.min(HISTORY_SECONDS, now - history[0].time) || 1;
  const x = (time) => (WIDTH - (WIDTH * (now - time)) / span).toFixed(1);
  const y = (value) => (ZERO_Y - ((ZERO_Y - PEAK_Y) * value) / peak).toFixed(1);
  const shapes = stretches(index).flatMap((samples) => {
    const points = samples.map(({ time, value }) => `${x(time)},${y(value)}`).join(" ");
    const area = `${x(samples[0].time)},${HEIGHT} ${points} ${x(samples.at(-1).time)},${HEIGHT}`;
    return [svg("polygon", { points: area }), svg("polyline", { points })];
  });
  const title = svg("title", {}, `The last ${duration(span)}`);
  const viewBox = `0 0 ${WIDTH} ${HEIGHT}`;
  return svg("svg", { viewBox, preserveAspectRatio: "none", "aria-hidden": true }, title, shapes);
}

/** Adds the figures in /status to the history, and shows a tile for each. */
export function showFigures(status) {
  const now = Date.now() / 1000;
  const figures = figuresOf(status);
  history = history.filter(({ time }) => time > now - HISTORY_SECONDS - GAP_SECONDS);
  history.push({ time: now, values: figures.map(({ value }) => value) });
  const tiles = figures.map(({ label, period, text, note }, index) =>
    html(
      "div",
      { class: "panel figure" },
      html("h2", { class: "quiet" }, label, " ", html("span", { class: "period" }, period)),
      html("p", {}, html("strong", {}, text), " ", html("span", { class: "quiet" }, note)),
      sparkline(index, now),
    ),
  );
  show(byId("figures"), tiles);
}
