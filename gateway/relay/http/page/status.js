// Polls the admin port, and says whether what the page shows is current.

import { get, NeedsKey, useKey } from "./api.js";
import { showFleet } from "./fleet.js";
import { fetchRequests, offerFilters, showRequests } from "./list.js";
import { showLoad } from "./load.js";
import { showChosen } from "./panel.js";
import {
  $, age, clock, count, draw, duration, el, hasSelection, milliseconds, percent, setText, some,
  sparkline, stateBadge, withCode,
} from "./view.js";

const EVERY_MS = 1000;
const STALE_MS = 2500;

let paused = false;
let shownAt = null;
let askedAt = null; // Of the oldest call that has had no answer.

function showUnanswered(text) {
  setText($("#unanswered"), text);
  $("#unanswered").hidden = !text;
}

function showFreshness() {
  const stale = !paused && askedAt !== null && performance.now() - askedAt > STALE_MS;
  const since = shownAt ? ` This is how things stood at ${clock(shownAt)}.` : "";
  const why = paused ? "Paused." : stale ? "Stale: the gateway does not answer." : "";
  const selected = hasSelection(document.body) ? "The part in which you have selected text is not updated." : "";
  setText($("#freshness"), why ? why + since : selected);
  $("main").classList.toggle("stale", stale);
  $("#state").hidden = stale;
}

function showVerdict({ level, headline, summary, findings }) {
  $("#verdict").dataset.level = level;
  setText($("#headline"), headline);
  draw($("#summary"), summary);
  draw($("#findings"), ...findings.map((it) => el("li", `is-${it.level}`, ...withCode(it.text))));
  document.title = level === "ok" ? "prefixgate" : `prefixgate: ${headline}`;
}

function showHead({ state, version, time, uptime_s, hashing, models, token_log: log }) {
  const simulated = models.some((model) => model.simulated);
  draw($("#state"), stateBadge(state), simulated ? el("span", "badge", "simulated") : "");
  draw($("#about"), `${version} · up ${duration(uptime_s)} · ${hashing} hashing`);
  const reach = Date.parse(log.oldest_time) ? `, which reaches back ${age(log.oldest_time, time)}` : "";
  const older = log.enabled
    ? `For older ones, \`prefixgate failures\` and \`prefixgate explain\` read the token log${reach}.`
    : "The token log is off, so no older ones are kept.";
  draw($("#log"), ...withCode(`Only recent requests are kept, and none from before the start, ${duration(uptime_s)} ago. ${older}`));
}

function showTiles({ traffic, totals, replicas, models, window_s }, history) {
  const total = (items, name) => items.reduce((sum, item) => sum + item[name], 0);
  const line = (name, top) => sparkline(history.map((slice) => slice[name]), top);
  const tile = (title, value, note, chart) =>
    el("div", "card", el("h2", "", title), el("strong", "", value), el("small", "", note), chart);
  const ready = replicas.filter((replica) => replica.state === "ready").length;
  const troubles = (failed, { refused, retried, unauthorized }) =>
    `${count(failed)}\u00a0failed, ${count(refused)}\u00a0refused, ${count(retried)}\u00a0retried` +
    (unauthorized ? `, ${count(unauthorized)}\u00a0with no valid key` : "");
  const ever = totals.failed + totals.refused + totals.retried + totals.unauthorized;
  draw(
    $("#tiles"),
    tile("Cache hit rate", percent(traffic.hit_rate), `of tokens, last ${window_s} s`, line("hit_rate", 1)),
    tile("In time", percent(traffic.in_time), `of requests, last ${window_s} s`, line("in_time", 1)),
    tile("Time to first token", milliseconds(traffic.first_token_p50_ms),
      `median; p95 ${milliseconds(traffic.first_token_p95_ms)}`, line("first_token_p50_ms")),
    tile("Requests a second", traffic.requests_per_s.toFixed(1), `last ${window_s} s`, line("requests_per_s")),
    tile("In flight", count(total(replicas, "in_flight")), `${count(total(models, "queued"))} queued`,
      el("p", "quiet", `${ready} of ${some(replicas.length, "replica")} ready`)),
    tile(`Errors, last ${window_s} s`, count(traffic.errors + traffic.refused + traffic.unauthorized),
      troubles(traffic.errors, traffic),
      el("p", "quiet", `Since the start: ${ever ? troubles(totals.failed, totals) : "none"}`)),
  );
}

async function refresh() {
  askedAt ??= performance.now();
  try {
    const [status, recent] = await Promise.all([get("status"), fetchRequests()]);
    askedAt = null;
    if (paused) return;
    shownAt = status.time;
    showUnanswered("");
    showVerdict(status.verdict);
    showHead(status);
    showTiles(status, recent.history);
    showFleet(status);
    showLoad(status);
    offerFilters(status);
    showRequests(recent);
    $("#login").hidden = true;
    $("main").hidden = false;
    showChosen();
  } catch (error) {
    const locked = error instanceof NeedsKey;
    if (locked) askedAt = null;
    showUnanswered(locked ? error.message : `The last call failed: ${error.message}`);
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
