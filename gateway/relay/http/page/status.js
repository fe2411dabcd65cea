// Polls the admin port, and says whether what the page shows is current.

import { get, NeedsKey, useKey } from "./api.js";
import { showFleet, showUsage } from "./fleet.js";
import { fetchRequests, offerFilters, showRequests } from "./list.js";
import { showChosen } from "./panel.js";
import {
  $, clock, count, duration, el, milliseconds, percent, setText, sparkline, stateBadge,
} from "./view.js";

const EVERY_MS = 1000;
const STALE_MS = 2500;

let paused = false;
let shownAt = null;
let askedAt = null; // Of the oldest call that has had no answer.

function showProblems(problems) {
  const texts = problems.filter(Boolean);
  // Unchanged, it is left alone, or a screen reader would read it out every second.
  if ($("#problems").textContent === texts.join("")) return;
  $("#problems").replaceChildren(...texts.map((text) => el("p", "", text)));
}

function showFreshness() {
  const stale = !paused && askedAt !== null && Date.now() - askedAt > STALE_MS;
  const since = shownAt ? ` This is how things stood at ${clock(shownAt)}.` : "";
  const why = paused ? "Paused." : stale ? "Stale: the gateway does not answer." : "";
  setText($("#freshness"), why && why + since);
  $("main").classList.toggle("stale", stale);
  $("#state").hidden = stale;
}

function showHead({ state, version, uptime_s, hashing, models, settings, token_log: log, ray_problems }) {
  const simulated = models.some((model) => model.simulated);
  $("#state").replaceChildren(stateBadge(state), simulated ? el("span", "badge", "simulated") : "");
  $("#about").textContent = `${version} · up ${duration(uptime_s)} · ${hashing} hashing`;
  const age = (Date.now() - Date.parse(log.oldest_time)) / 1000;
  const reach = Number.isNaN(age) ? "" : `the token log reaches back ${duration(age)}`;
  $("#log").textContent = log.enabled ? reach : "the token log is off";
  showProblems([
    ...(ray_problems ?? []),
    ...models.map((model) => model.unused_settings),
    settings.problem && `${settings.path} is not in force: ${settings.problem}`,
    settings.differing_files?.length &&
      `Gateways whose files are not in force: ${settings.differing_files.join(", ")}.`,
    log.dropped && `The token log has dropped ${count(log.dropped)} records.`,
  ]);
}

function showTiles({ traffic, totals, replicas, models, window_s }, history) {
  const total = (items, name) => items.reduce((sum, item) => sum + item[name], 0);
  const line = (name, top) => sparkline(history.map((slice) => slice[name]), top);
  const tile = (title, value, note, chart) =>
    el("div", "card", el("h2", "", title), el("strong", "", value), el("small", "", note), chart);
  const ready = replicas.filter((replica) => replica.state === "ready").length;
  const troubles = (failed, refused, retries) =>
    `${count(failed)} failed, ${count(refused)} refused, ${count(retries)} retried`;
  $("#tiles").replaceChildren(
    tile("Cache hit rate", percent(traffic.hit_rate), `of tokens, last ${window_s} s`,
      line("hit_rate", 1)),
    tile("Time to first token", milliseconds(traffic.first_token_p50_ms),
      `median; p95 ${milliseconds(traffic.first_token_p95_ms)}`, line("first_token_p50_ms")),
    tile("Requests a second", traffic.requests_per_s.toFixed(1),
      traffic.in_time === null ? "" : `${percent(traffic.in_time)} in time`, line("requests_per_s")),
    tile("In flight", count(total(replicas, "in_flight")), `${count(total(models, "queued"))} queued`,
      el("p", "quiet", `${ready} of ${replicas.length} replicas ready`)),
    tile(`Errors, last ${window_s} s`, count(traffic.errors + traffic.refused),
      troubles(traffic.errors, traffic.refused, traffic.retries),
      el("p", "quiet", `Since the start: ${troubles(totals.failed, totals.refused, totals.retried)}`)),
  );
}

async function refresh() {
  askedAt ??= Date.now();
  try {
    const [status, recent] = await Promise.all([get("status"), fetchRequests()]);
    askedAt = null;
    if (paused) return;
    shownAt = Date.now();
    showHead(status);
    showTiles(status, recent.history);
    showFleet(status);
    showUsage();
    offerFilters(status);
    showRequests(recent);
    $("#login").hidden = true;
    $("main").hidden = false;
    showChosen();
  } catch (error) {
    const locked = error instanceof NeedsKey;
    if (locked) askedAt = null;
    showProblems([locked ? error.message : `The last call failed: ${error.message}`]);
    $("#state").replaceChildren();
    $("main").hidden ||= locked;
    $("#login").hidden = !locked;
  }
}

async function keepRefreshing() {
  if (!paused && !document.hidden) await refresh();
  setTimeout(keepRefreshing, EVERY_MS);
}

$("#login").onsubmit = (event) => {
  event.preventDefault();
  useKey($("#key").value.trim());
  event.target.reset();
  refresh();
};
$("#pause").onclick = ({ target }) => {
  paused = !paused;
  target.ariaPressed = paused;
  showFreshness();
};
setInterval(showFreshness, EVERY_MS / 4);
keepRefreshing();
