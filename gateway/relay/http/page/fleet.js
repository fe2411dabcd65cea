// The tables of what serves: models, replicas, their failures, cache tiers, nodes and gateways.

import {
  $, age, count, dateAndClock, draw, duration, el, fillTable, hitBar, milliseconds, percent,
  shareBar, showSection, some, stateBadge, withCode, withFacts,
} from "./view.js";

export function showFleet(status) {
  showModels(status);
  showReplicas(status);
  showFailures(status);
  showTiers(status);
  showNodes(status);
  showGateways(status);
}

function showModels({ models, replicas }) {
  const own = Map.groupBy(replicas, (replica) => replica.model);
  const fleet = (model) => {
    const decoders = (own.get(model.name) ?? []).filter((replica) => replica.role !== "prefill");
    const ready = decoders.filter((replica) => replica.state === "ready").length;
    const range = model.replicas_range;
    return withFacts(`${ready} of ${decoders.length} ready`, range && `scales from ${range.min} to ${range.max}`);
  };
  const wanted = ({ replicas_wanted: decoders, prefill_replicas_wanted: prefill, why_wanted: why }) =>
    withFacts(count(decoders) + (prefill ? `, and ${count(prefill)} for prefill` : ""), why);
  const inTime = ({ traffic, targets }) =>
    withFacts(
      percent(traffic.in_time),
      `first token within ${targets.first_token_s} s, then ${milliseconds(1000 * targets.per_token_s)} each`,
    );
  const queue = (model) =>
    withFacts(
      count(model.queued),
      model.queued && `for up to ${duration(model.longest_wait_s)}`,
      model.queued_background && `${count(model.queued_background)} more in the background`,
    );
  const sessions = ({ sessions: { active, tokens, waiting } }) =>
    active || waiting
      ? withFacts(count(active), some(tokens, "token").replace(" ", "\u00a0"), waiting && `${count(waiting)} waiting for a place`)
      : "–";
  const name = (m) => withFacts(el("b", "", m.name), `policy ${m.policy}`, m.weights && `weights ${m.weights}`);
  const columns = [
    ["Model", name, "title"],
    ["State", (m) => stateBadge(m.state), "state"],
    ["Replicas", fleet],
    ["Queued", queue, "prose"],
    ["Sessions", sessions, "prose optional"],
    ["In time", inTime, "prose whole"],
    ["Replicas wanted", wanted, "prose whole"],
  ];
  fillTable($("#models"), columns, models);
}

function nameOf({ id, url, pid, gpus, role, ranks, weights, adapters }) {
  return withFacts(
    el("b", "", id),
    url?.replace(/^http:\/\//, ""),
    pid && `pid ${pid}`,
    gpus.length && `GPU ${gpus.join(",")}`,
    role !== "both" && role,
    ranks.length && `in flight by rank: ${ranks.map((rank) => rank.in_flight).join(", ")}`,
    weights && `weights ${weights}`,
    adapters.length && `adapters: ${adapters.join(", ")}`,
  );
}

function stateOf({ state, slow, problem, last_failure: failure, traffic }, { window_s, time }) {
  const failed = state !== "failing" && traffic.failed_attempts;
  const badge = slow && state === "ready" ? el("span", "badge warn", "slow") : stateBadge(state);
  if (failed && state === "ready") badge.className = "badge warn";
  const notes = [
    problem,
    failed && `${some(failed, "attempt")} failed here in ${window_s} s. ${traffic.last_error}`,
    failure && failure.cause !== problem && `It failed ${age(failure.time, time)} ago. ${failure.cause}`,
  ];
  return withFacts(badge, notes.filter(Boolean).join(" "));
}

function showReplicas(status) {
  const time = (name) => (r) => milliseconds(r.traffic[`engine_${name}_p50_ms`]);
  const columns = [
    ["Replica", nameOf, "title"],
    ["State", (r) => stateOf(r, status), "state prose"],
    ["In flight", (r) => count(r.in_flight), "number"],
    ["Requests/s", (r) => r.traffic.requests_per_s.toFixed(1), "number"],
    ["Hit rate", (r) => hitBar(r.traffic.hit_rate)],
    ["First token", time("first_token"), "number optional"],
    ["Per token", time("per_token"), "number optional"],
    ["Whole reply", time("reply"), "number"],
    ["Tokens a step", (r) => r.tokens_per_step?.toFixed(2) ?? "–", "number optional"],
    ["Cache, in tokens", (r) => count(r.cache_tokens), "number optional"],
    ["KV events", (r) => (r.kv_events ? "followed" : "–"), "number optional"],
    ["Restarts", (r) => count(r.restarts || null), "number optional"],
  ];
  fillTable($("#replicas"), columns, status.replicas);
}

/** What was open stays open. */
function showFailures({ replicas }) {
  const failures = replicas
    .flatMap((r) => [r.last_failure, ...r.earlier_failures].map((it) => it && { ...it, id: r.id }))
    .filter(Boolean)
    .sort((one, other) => other.time.localeCompare(one.time));
  const open = [...document.querySelectorAll("#failures [open]")].map((node) => node.dataset.name);
  const row = ({ id, time, cause, output }) => {
    const line = [el("time", "quiet", dateAndClock(time)), " ", el("b", "", id), " ", ...withCode(cause)];
    if (!output) return el("p", "", ...line);
    const details = el("details", "", el("summary", "", ...line), el("pre", "", output));
    details.dataset.name = id + time;
    details.open = open.includes(id + time);
    return details;
  };
  draw($("#failures"), ...failures.map(row));
  showSection("#failures", failures.length);
}

/** Shown only if some replica has a tier below the GPU. */
function showTiers({ replicas }) {
  const hits = (r, ...tiers) => tiers.reduce((sum, t) => sum + (r.cached_tokens_by_tier[t] ?? 0), 0);
  const all = (r) => hits(r, "gpu", "host", "disk", "remote");
  const tier = (title, source, size, ...tiers) => {
    const has = (r) => all(r) && (r[size] || hits(r, ...tiers));
    return [
      [`${title}, in tokens`, (r) => count(r[size] || null), "number optional"],
      [`Share of hits from ${source}`, (r) => shareBar(has(r) ? hits(r, ...tiers) / all(r) : null), "optional"],
    ];
  };
  const columns = [
    ["Replica", (r) => el("b", "", r.id), "title"],
    ...tier("GPU", "the GPU", "cache_tokens", "gpu"),
    ...tier("Host memory", "host memory", "host_tokens", "host"),
    ...tier("Disk", "the disk", "disk_tokens", "disk", "remote"),
  ];
  const tiered = replicas.filter((r) => r.host_tokens || r.disk_tokens || all(r) > hits(r, "gpu"));
  showSection("#tiers", tiered.length);
  fillTable($("#tiers"), columns, tiered);
}

function showNodes({ ray_nodes: nodes }) {
  const state = ({ problem }) =>
    problem ? withFacts(el("span", "badge warn", "unusable"), problem) : stateBadge("ready");
  const columns = [
    ["Node", (node) => el("b", "", node.host), "title"],
    ["State", state, "state prose"],
    ["GPUs", (node) => count(node.gpus), "number"],
    ["Free GPUs", (node) => count(node.free), "number"],
    ["Replicas", (node) => node.replicas.join(", ") || "–", "prose"],
  ];
  showSection("#nodes", nodes);
  fillTable($("#nodes"), columns, nodes ?? [], nodes?.length ? "" : "Ray's head names no node now.");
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
