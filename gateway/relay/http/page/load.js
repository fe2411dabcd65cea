// The tables of who is served: keys, their usage, sessions and batches. Each shows only if it applies.

import { get } from "./api.js";
import {
  $, count, dateAndClock, duration, el, fillTable, hitBar, milliseconds, setText, shareBar,
  showSection, withFacts,
} from "./view.js";

const USAGE_EVERY_MS = 5000;
const MOST_ROWS = 20;
const MOST_SESSIONS = 10;

let usageDue = 0;

export function showLoad(status) {
  showKeys(status);
  showSessions(status);
  showBatches(status);
  showUsage(status);
}

const cut = (shown, all, which) => (shown < all ? `These are the ${which} ${shown} of ${count(all)}.` : "");

function showKeys({ key_traffic: keys, verdict }) {
  const marks = { key_flooding: "flooding", key_throttled: "over its limits" };
  const name = ({ name }) => {
    const finding = verdict.findings.find(({ kind, subject }) => marks[kind] && subject === name);
    return el("span", "", el("b", "", name), " ", finding ? el("span", "badge warn", marks[finding.kind]) : "");
  };
  const columns = [
    ["Key", name, "title"],
    ["Share of tokens", (key) => shareBar(key.share)],
    ["Weight", (key) => count(key.weight), "number"],
    ["Requests", (key) => count(key.requests), "number"],
    ["In flight", (key) => count(key.in_flight), "number"],
    ["Queued", (key) => count(key.queued), "number"],
    ["Mean wait", (key) => milliseconds(key.mean_wait_ms), "number"],
    ["Refused", (key) => count(key.refused), "number"],
    ["Failed", (key) => count(key.errors), "number"],
  ];
  showSection("#keys", keys.length);
  fillTable($("#keys"), columns, keys.slice(0, MOST_ROWS), cut(MOST_ROWS, keys.length, "busiest"));
}

function showSessions({ models }) {
  const active = models.reduce((sum, model) => sum + model.sessions.active, 0);
  const largest = models
    .flatMap((model) => model.sessions.largest)
    .sort((one, other) => other.tokens - one.tokens)
    .slice(0, MOST_SESSIONS);
  const columns = [
    ["Session", (it) => el("span", "mono", it.id), "title"],
    ["Key", (it) => it.key ?? "–", "prose optional"],
    ["Replica", (it) => it.replica ?? "–", "prose"],
    ["Turns", (it) => count(it.turns), "number"],
    ["Context, in tokens", (it) => count(it.tokens), "number"],
    ["Last heard of", (it) => (it.quiet_s ? `${duration(it.quiet_s)} ago` : "running"), "number"],
  ];
  showSection("#sessions", active);
  fillTable($("#sessions"), columns, largest, cut(largest.length, active, "largest"));
}

function showBatches({ batches: { open, oldest } }) {
  const state = ({ status, problem }) =>
    withFacts(el("span", problem ? "badge warn" : "badge", problem ? "held up" : status.replace("_", " ")), problem);
  const done = ({ request_counts: { total, completed, failed } }) =>
    shareBar(total ? (completed + failed) / total : null);
  const columns = [
    ["Batch", (it) => withFacts(el("span", "mono", it.id), it.model, it.key && `key ${it.key}`), "title"],
    ["State", state, "state prose"],
    ["Done", done],
    ["Lines", (it) => count(it.request_counts.total || null), "number"],
    ["Failed", (it) => count(it.request_counts.failed), "number"],
    ["Expires", (it) => dateAndClock(it.expires), "number"],
  ];
  showSection("#batches", open);
  fillTable($("#batches"), columns, oldest, cut(oldest.length, open, "oldest"));
}

function drawUsage(rows, note) {
  const columns = [
    ["Key", (r) => el("b", "", r.key ?? "–"), "title"],
    ["Model", (r) => r.model, "prose"],
    ["Requests", (r) => count(r.requests), "number"],
    ["Prompt tokens", (r) => count(r.prompt_tokens), "number"],
    ["Cached", (r) => hitBar(r.prompt_tokens ? r.cached_tokens / r.prompt_tokens : null)],
    ["Output tokens", (r) => count(r.output_tokens), "number"],
  ];
  const tokens = (r) => r.prompt_tokens + r.output_tokens;
  const largest = rows.sort((one, other) => tokens(other) - tokens(one)).slice(0, MOST_ROWS);
  setText($("#no-usage"), note);
  $("#usage").hidden = !rows.length;
  showSection("#usage", note || rows.some((r) => r.key));
  fillTable($("#usage"), columns, largest, cut(MOST_ROWS, rows.length, "largest"));
}

/** It is read from disk, so less often than the rest. */
async function showUsage({ usage, keys }) {
  if (!keys.length) return drawUsage([], "");
  if (!usage.enabled) return drawUsage([], "Usage is not counted, because the settings turn it off.");
  if (performance.now() < usageDue) return;
  usageDue = Infinity;
  try {
    const rows = await get("usage", { since: "23h" });
    const partial = rows.some((r) => r.partial);
    drawUsage(rows, partial ? "These figures are too small, because a gateway's usage is missing." : "");
    usageDue = rows.length ? performance.now() + USAGE_EVERY_MS : 0;
  } catch (error) {
    drawUsage([], `Usage could not be read: ${error.message}`);
    usageDue = performance.now() + USAGE_EVERY_MS;
  }
}
