// Polls the admin port, and shows what it says.

import { requestView } from "./request.js";
import {
  $, count, duration, el, fillTable, hitBar, milliseconds, percent, sparkline, stateBadge,
  statusBadge,
} from "./view.js";

const EVERY_MS = 1000;
const USAGE_EVERY_MS = 5000;
const TIMEOUT_MS = 15000;
const KEY = "prefixgate-admin-key";

let paused = false;
let listed = "";
let usageDue = 0;

class NeedsKey extends Error {}

async function get(path) {
  const key = sessionStorage.getItem(KEY);
  // A header holds bytes, and the gateway reads them as UTF-8.
  const bytes = key && String.fromCharCode(...new TextEncoder().encode(key));
  const headers = key ? { Authorization: `Bearer ${bytes}` } : {};
  const reply = await fetch(path, { headers, signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (reply.status === 401) throw new NeedsKey(key ? "That key is not valid." : "");
  const body = await reply.json();
  if (!reply.ok) throw new Error(body.error.message);
  return body;
}

function showProblems(problems) {
  const texts = problems.filter(Boolean);
  // Unchanged, it is left alone, or a screen reader would read it out every second.
  if ($("#problems").textContent === texts.join("")) return;
  $("#problems").replaceChildren(...texts.map((text) => el("p", "", text)));
}

function showHead({ state, version, uptime_s, hashing, models, settings, token_log: log }) {
  const simulated = models.some((model) => model.simulated);
  $("#state").replaceChildren(stateBadge(state), simulated ? el("span", "badge", "simulated") : "");
  $("#about").textContent = `${version} · up ${duration(uptime_s)} · ${hashing} hashing`;
  $("#models").textContent = models
    .map((model) => `${model.name}: policy ${model.policy}, ${count(model.queued)} queued`)
    .join(" · ");
  const age = (Date.now() - Date.parse(log.oldest_time)) / 1000;
  const reach = Number.isNaN(age) ? "" : `the token log reaches back ${duration(age)}`;
  $("#log").textContent = log.enabled ? reach : "the token log is off";
  showProblems([
    settings.problem && `${settings.path} is not in force: ${settings.problem}`,
    log.dropped && `The token log has dropped ${count(log.dropped)} records.`,
  ]);
}

function showTiles({ traffic, replicas, models, window_s }, { history }) {
  const total = (items, name) => items.reduce((sum, item) => sum + item[name], 0);
  const line = (name, top) => sparkline(history.map((slice) => slice[name]), top);
  const tile = (title, value, note, chart) =>
    el("div", "card", el("h2", "", title), el("strong", "", value), el("small", "", note), chart);
  const ready = replicas.filter((replica) => replica.state === "ready").length;
  $("#tiles").replaceChildren(
    tile("Cache hit rate", percent(traffic.hit_rate), `of prompt tokens, last ${window_s} s`,
      line("hit_rate", 1)),
    tile("Time to first token", milliseconds(traffic.first_token_p50_ms),
      `median; p95 ${milliseconds(traffic.first_token_p95_ms)}`, line("first_token_p50_ms")),
    tile("Requests a second", traffic.requests_per_s.toFixed(1),
      `${count(traffic.errors)} failed with 5xx`, line("requests_per_s")),
    tile("In flight", count(total(replicas, "in_flight")), `${count(total(models, "queued"))} queued`,
      el("p", "quiet", `${ready} of ${replicas.length} replicas ready`)),
  );
}

function trouble({ problem, last_failure: failure }) {
  const note = el("span", "problem", problem ?? "");
  if (failure && failure.cause !== problem) {
    const ago = duration((Date.now() - Date.parse(failure.time)) / 1000);
    const last = el("span", "quiet", ` Failed ${ago} ago. ${failure.cause}`);
    last.title = failure.time;
    note.append(last);
  }
  return note;
}

/** Shown only if some replica has a tier below the GPU. */
function showTiers({ replicas }) {
  const hits = (r, ...tiers) => tiers.reduce((sum, t) => sum + (r.cached_tokens_by_tier[t] ?? 0), 0);
  const all = (r) => hits(r, "gpu", "host", "disk", "remote");
  const tier = (title, size, ...tiers) => [
    [`${title}, tokens`, (r) => count(r[size] || null), "number"],
    ["Share of hits", (r) => hitBar(all(r) ? hits(r, ...tiers) / all(r) : null)],
  ];
  const columns = [
    ["Replica", (r) => el("b", "", r.id)],
    ...tier("GPU", "cache_tokens", "gpu"),
    ...tier("Host memory", "host_tokens", "host"),
    ...tier("Shared disk", "disk_tokens", "disk", "remote"),
  ];
  const tiered = replicas.filter((r) => r.host_tokens || r.disk_tokens || all(r) > hits(r, "gpu"));
  $("#tiers").closest("section").hidden = !tiered.length;
  fillTable($("#tiers"), columns, tiered);
}

function showReplicas({ replicas }) {
  const columns = [
    ["Replica", (r) => el("b", "", r.id)],
    ["State", (r) => el("span", "", stateBadge(r.state), trouble(r))],
    ["Hit rate", (r) => hitBar(r.traffic.hit_rate)],
    ["In flight", (r) => count(r.in_flight), "number"],
    ["Requests/s", (r) => r.traffic.requests_per_s.toFixed(1), "number"],
    ["First token", (r) => milliseconds(r.traffic.first_token_p50_ms), "number"],
    ["p95", (r) => milliseconds(r.traffic.first_token_p95_ms), "number"],
    ["Cache, tokens", (r) => count(r.cache_tokens), "number"],
    ["KV events", (r) => (r.kv_events ? "followed" : "–"), "number"],
    ["Restarts", (r) => count(r.restarts), "number"],
  ];
  fillTable($("#replicas"), columns, replicas);
}

/** Shown only if some request had a key. It is read from disk, so less often than the rest. */
async function showUsage() {
  if (Date.now() < usageDue) return;
  const rows = await get("admin/usage?since=23h");
  usageDue = rows.length ? Date.now() + USAGE_EVERY_MS : 0;
  const columns = [
    ["Key", (r) => el("b", "", r.key ?? "–")],
    ["Model", (r) => r.model],
    ["Requests", (r) => count(r.requests), "number"],
    ["Prompt tokens", (r) => count(r.prompt_tokens), "number"],
    ["Cached", (r) => hitBar(r.prompt_tokens ? r.cached_tokens / r.prompt_tokens : null)],
    ["Output tokens", (r) => count(r.output_tokens), "number"],
  ];
  $("#usage").closest("section").hidden = !rows.some((r) => r.key);
  fillTable($("#usage"), columns, rows);
}

function showRequests({ requests }) {
  const ids = JSON.stringify(requests.map((request) => request.id));
  // Rows must not move from under the pointer, nor take the keyboard's focus with them.
  const inUse = $("#requests").querySelector("tbody tr:hover, :focus-visible");
  if (ids === listed || inUse) return;
  listed = ids;
  const link = (r) => {
    const anchor = el("a", "", new Date(r.time).toLocaleTimeString("en-GB"));
    anchor.href = `#${encodeURIComponent(r.id)}`;
    return anchor;
  };
  const hit = (r) => (r.cached_tokens == null || !r.prompt_tokens ? null : r.cached_tokens / r.prompt_tokens);
  const warned = (r) => el("span", "problem", r.warnings.length ? "⚠" : "");
  const columns = [
    ["Time", link],
    ["Status", (r) => el("span", "", statusBadge(r.status), warned(r))],
    ["Replica", (r) => r.replica ?? "–"],
    ["Tokens", (r) => count(r.prompt_tokens), "number"],
    ["Cached", (r) => hitBar(hit(r))],
    ["First token", (r) => milliseconds(r.first_token_ms), "number"],
  ];
  for (const row of fillTable($("#requests"), columns, requests)) {
    row.onclick = () => row.querySelector("a").click();
  }
  if (!requests.length) $("#requests").append(el("caption", "quiet", "None yet."));
  markSelected();
}

function markSelected() {
  for (const anchor of document.querySelectorAll("#requests a")) {
    anchor.closest("tr").classList.toggle("chosen", anchor.hash === location.hash);
  }
}

async function showSelected() {
  const hash = location.hash;
  const notice = (text) => [el("h2", "", "Request"), el("p", "quiet", text)];
  let view = notice("Choose a request to see its tokens, and why it went where it did.");
  markSelected();
  try {
    if (hash) view = requestView(await get(`admin/requests/${hash.slice(1)}`));
  } catch (error) {
    view = notice(error.message);
  }
  if (hash !== location.hash) return;
  $("#request").replaceChildren(...view);
  const edge = $(".tokens .computed");
  if (edge) edge.parentNode.scrollTop = edge.offsetTop - edge.parentNode.clientHeight / 2;
}

async function refresh() {
  try {
    const [status, recent] = await Promise.all([get("admin/status"), get("admin/requests")]);
    showHead(status);
    showTiles(status, recent);
    showReplicas(status);
    showTiers(status);
    showRequests(recent);
    showUsage().catch(() => ($("#usage").closest("section").hidden = true));
    $("#login").hidden = true;
    $("main").classList.remove("stale");
    if ($("main").hidden) {
      $("main").hidden = false;
      showSelected();
    }
  } catch (error) {
    const locked = error instanceof NeedsKey;
    showProblems([locked ? error.message : `The gateway does not answer: ${error.message}`]);
    $("#state").replaceChildren();
    $("main").classList.add("stale");
    $("main").hidden ||= locked;
    $("#login").hidden = !locked;
  }
}

async function keepRefreshing() {
  if (!paused && !document.hidden && $("#login").hidden) await refresh();
  setTimeout(keepRefreshing, EVERY_MS);
}

$("#login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem(KEY, $("#key").value.trim());
  event.target.reset();
  refresh();
};
$("#pause").onclick = ({ target }) => {
  paused = !paused;
  target.ariaPressed = paused;
};
addEventListener("hashchange", showSelected);
keepRefreshing();
