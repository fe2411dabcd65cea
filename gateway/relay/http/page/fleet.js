// The tables of replicas, their failures, cache tiers, keys and gateways.

import { get } from "./api.js";
import {
  $, count, dateAndClock, duration, el, fillTable, hitBar, milliseconds, stateBadge,
} from "./view.js";

const USAGE_EVERY_MS = 5000;

let usageDue = 0;
let failuresShown = "";

export function showFleet(status) {
  $("#models").textContent = status.models
    .map((model) => `${model.name}: policy ${model.policy}, ${count(model.queued)} queued`
      + `, ${count(model.replicas_wanted)} replica(s) wanted`
      + (model.problem ? `. ${model.problem}` : ""))
    .join(" · ");
  showReplicas(status);
  showFailures(status);
  showTiers(status);
  showGateways(status);
}

function showSection(selector, shown) {
  $(selector).closest("section").hidden = !shown;
}

function nameOf({ id, gpus, role, ranks, weights, adapters }) {
  const facts = [
    gpus.length && `GPU ${gpus.join(",")}`,
    role !== "both" && role,
    ranks?.length && `in flight by rank: ${ranks.map((rank) => rank.in_flight).join(", ")}`,
    weights && `weights ${weights}`,
    adapters?.length && `adapters: ${adapters.join(", ")}`,
  ];
  return el("span", "", el("b", "", id), el("small", "under", facts.filter(Boolean).join(" · ")));
}

function stateOf({ state, problem, last_failure: failure, traffic }, window_s) {
  const failed = traffic.failed_attempts;
  const badge = stateBadge(state);
  if (failed && state === "ready") badge.className = "badge warn";
  const notes = [problem, failed && `${count(failed)} attempts failed here in ${window_s} s.`];
  const cell = el("span", "", badge, el("span", "problem", notes.filter(Boolean).join(" ")));
  if (failure && failure.cause !== problem) {
    const ago = duration((Date.now() - Date.parse(failure.time)) / 1000);
    cell.append(el("small", "under", `Failed ${ago} ago. ${failure.cause}`));
  }
  return cell;
}

function showReplicas({ replicas, window_s }) {
  const columns = [
    ["Replica", nameOf, "title"],
    ["State", (r) => stateOf(r, window_s), "title prose"],
    ["In flight", (r) => count(r.in_flight), "number"],
    ["Requests/s", (r) => r.traffic.requests_per_s.toFixed(1), "number"],
    ["Hit rate", (r) => hitBar(r.traffic.hit_rate)],
    ["First token", (r) => milliseconds(r.traffic.first_token_p50_ms), "number"],
    ["p95", (r) => milliseconds(r.traffic.first_token_p95_ms), "number"],
    ["Cache, tokens", (r) => count(r.cache_tokens), "number"],
    ["KV events", (r) => (r.kv_events ? "followed" : "–"), "number"],
    ["Restarts", (r) => count(r.restarts), "number"],
  ];
  fillTable($("#replicas"), columns, replicas);
}

/** Drawn again only for news, and what was open stays open. */
function showFailures({ replicas }) {
  const failures = replicas
    .flatMap((r) => [r.last_failure, ...r.earlier_failures].map((it) => it && { ...it, id: r.id }))
    .filter(Boolean)
    .sort((one, other) => other.time.localeCompare(one.time));
  if (failuresShown === (failuresShown = JSON.stringify(failures))) return;
  const open = [...document.querySelectorAll("#failures [open]")].map((node) => node.dataset.name);
  const row = ({ id, time, cause, output }) => {
    const line = [el("time", "quiet", dateAndClock(time)), " ", el("b", "", id), ` ${cause}`];
    if (!output) return el("p", "", ...line);
    const details = el("details", "", el("summary", "", ...line), el("pre", "", output));
    details.dataset.name = id + time;
    details.open = open.includes(id + time);
    return details;
  };
  $("#failures").replaceChildren(...failures.map(row));
  showSection("#failures", failures.length);
}

/** Shown only if some replica has a tier below the GPU. */
function showTiers({ replicas }) {
  const hits = (r, ...tiers) => tiers.reduce((sum, t) => sum + (r.cached_tokens_by_tier[t] ?? 0), 0);
  const all = (r) => hits(r, "gpu", "host", "disk", "remote");
  const tier = (title, size, ...tiers) => [
    [`${title}, tokens`, (r) => count(r[size] || null), "number"],
    [`${title}, hits`, (r) => hitBar(all(r) ? hits(r, ...tiers) / all(r) : null)],
  ];
  const columns = [
    ["Replica", (r) => el("b", "", r.id), "title"],
    ...tier("GPU", "cache_tokens", "gpu"),
    ...tier("Host memory", "host_tokens", "host"),
    ...tier("Shared disk", "disk_tokens", "disk", "remote"),
  ];
  const tiered = replicas.filter((r) => r.host_tokens || r.disk_tokens || all(r) > hits(r, "gpu"));
  showSection("#tiers", tiered.length);
  fillTable($("#tiers"), columns, tiered);
}

function showGateways({ gateways }) {
  const pids = (role) => (host) =>
    gateways.filter((g) => g.host === host && g.role === role).map((g) => g.pid).join(", ") || "–";
  const columns = [
    ["Host", (host) => el("b", "", host), "title"],
    ["Core's process", pids("core")],
    ["Relays' processes", pids("relay"), "prose"],
  ];
  fillTable($("#gateways"), columns, [...new Set(gateways.map((gateway) => gateway.host))]);
}

/** Shown only if some request had a key. It is read from disk, so less often than the rest. */
export async function showUsage() {
  if (Date.now() < usageDue) return;
  usageDue = Infinity;
  const rows = await get("usage", { since: "23h" }).catch(() => []);
  usageDue = rows.length ? Date.now() + USAGE_EVERY_MS : 0;
  const columns = [
    ["Key", (r) => el("b", "", r.key ?? "–"), "title"],
    ["Model", (r) => r.model, "prose"],
    ["Requests", (r) => count(r.requests), "number"],
    ["Prompt tokens", (r) => count(r.prompt_tokens), "number"],
    ["Cached", (r) => hitBar(r.prompt_tokens ? r.cached_tokens / r.prompt_tokens : null)],
    ["Output tokens", (r) => count(r.output_tokens), "number"],
  ];
  if (rows.some((r) => r.partial)) columns.push(["Note", () => "Partial: a gateway is missing", "prose"]);
  showSection("#usage", rows.some((r) => r.key));
  fillTable($("#usage"), columns, rows);
}
