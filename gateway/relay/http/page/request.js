// One request: its story, its tokens, and the replicas that it could have gone to.

import { count, dateAndClock, el, fillTable, milliseconds, outcomeBadge, some } from "./view.js";

const NOT_COSTS = ["replica", "score", "cached_tokens", "in_flight", "error"];
const TIERS = { gpu: "the GPU", host: "host memory", disk: "the disk" };
const UNITS = {
  cost: "seconds of expected delay",
  prefix: "tokens to compute",
  least_busy: "running sequences",
  round_robin: "turns: when it last had a request",
};

export function requestView(request) {
  const note = (kind, title, text) => el("p", `note ${kind}`, el("b", "", title), ` ${text}`);
  const remarks = request.warnings.filter((name) => request.remarks[name] !== "");
  return [
    el("h2", "", "Request", outcomeBadge(request), el("small", "mono", request.request_id)),
    el("p", "", [arrival, placing, cache, ending].map((tell) => tell(request)).join(" ")),
    request.error ? note("bad", "The client was told:", request.error) : "",
    ...remarks.map((name) => note("warn", name, request.remarks[name] ?? "")),
    ids(request),
    ...prompt(request),
    ...candidates(request),
  ];
}

/** The parts that are known, as one sentence. */
const sentence = (...parts) => `${parts.filter(Boolean).join("")}.`;
const tokens = (n) => some(n, "token");

const arrival = (r) =>
  sentence(
    `It arrived on ${dateAndClock(r.time)} at ${r.route}`,
    r.model && `, for ${r.model}`,
    r.adapter && ` with the adapter ${r.adapter}`,
    r.key && `, with the key ${r.key}`,
    r.tenant && ` of tenant ${r.tenant}`,
  );

const placing = (r) =>
  r.replica
    ? sentence(
        `It waited ${milliseconds(r.queue_ms)}, and went to ${r.replica}`,
        r.rank != null && `, rank ${r.rank},`,
        ` at attempt ${r.attempts}`,
        r.prefill_replica && `, after a prefill on ${r.prefill_replica}`,
        r.weights && `, with weights ${r.weights}`,
      )
    : "It reached no replica.";

function cache(r) {
  if (!r.replica || r.prompt_tokens == null) return "";
  const tiers = Object.entries(r.expected_tiers ?? {}).filter(([, n]) => n);
  const where = tiers.map(([tier, n]) => `${count(n)} in ${TIERS[tier]}`).join(", ");
  return sentence(
    `Its prompt had ${tokens(r.prompt_tokens)}`,
    r.cached_tokens != null && `, of which ${count(r.cached_tokens)} were cached`,
    r.expected_cached_tokens != null && `; the gateway expected ${count(r.expected_cached_tokens)}`,
    tiers.some(([tier]) => tier !== "gpu") && ` (${where})`,
  );
}

const ending = (r) =>
  sentence(
    r.first_token_ms != null && `Its first token came after ${milliseconds(r.first_token_ms)}. `,
    `It ended after ${milliseconds(r.total_ms)}`,
    r.output_tokens != null && `, with ${tokens(r.output_tokens)} of output`,
    r.finish_reason && ` and the finish reason “${r.finish_reason}”`,
    r.tokens_per_step && `. It gained ${r.tokens_per_step.toFixed(2)} tokens a step`,
    r.in_time === false && ". It missed its model's targets",
  );

function ids({ id, reply_id, custom_id, session }) {
  const known = Object.entries({ Record: id, Reply: reply_id, "Client's own": custom_id, Session: session });
  const fact = ([name, value]) =>
    value ? el("div", "", el("dt", "", `${name} id`), el("dd", "mono", value)) : "";
  return el("dl", "", ...known.map(fact));
}

function prompt({ prompt, cached_tokens: cached }) {
  if (!prompt) {
    const why =
      "Its tokens are not kept: they were not known, the token log is off or samples, " +
      "or newer requests took their place.";
    return [el("h3", "", "Prompt"), el("p", "quiet", why)];
  }
  const box = el("div", "tokens mono");
  box.tabIndex = 0;
  let next = 0;
  for (const { start, ids, texts } of prompt.parts) {
    if (start > next) box.append(el("div", "gap", `${tokens(start - next)} left out`));
    ids.forEach((id, offset) => {
      const kind = cached == null ? "unknown" : start + offset < cached ? "cached" : "computed";
      const token = el("span", kind, texts ? texts[offset] : `${id} `);
      token.title = `Token ${start + offset}, id ${id}, ${kind}`;
      box.append(token);
    });
    next = start + ids.length;
  }
  const legend =
    cached == null
      ? ["The engine did not say what it had cached."]
      : [el("span", "cached", "cached"), el("span", "computed", "computed")];
  if (!prompt.parts[0].texts) legend.push("Ids only: no replica could give the text.");
  return [el("h3", "", "Prompt", el("small", "legend", ...legend)), box];
}

function candidates({ decision: { policy, candidates }, replica, rank }) {
  if (!candidates?.length) return [];
  const figure = (value) => (typeof value === "number" ? value.toFixed(3) : "–");
  const costs = [...new Set(candidates.flatMap(Object.keys))].filter((k) => !NOT_COSTS.includes(k));
  const columns = [
    ["Replica", (c) => c.replica + (c.error ? ` (${c.error})` : ""), "title"],
    ["Score", (c) => figure(c.score), "number"],
    ["Cached tokens", (c) => count(c.cached_tokens), "number"],
    ["In flight", (c) => count(c.in_flight), "number"],
    ...costs.map((cost) => [cost, (c) => figure(c[cost]), "number quiet"]),
  ];
  const table = el("table", "candidates stacks");
  fillTable(table, columns, candidates).forEach((row, n) => {
    row.classList.toggle("chosen", candidates[n].replica === (rank == null ? replica : `${replica}:${rank}`));
  });
  const unit = UNITS[policy] ? `Scores and their terms are in ${UNITS[policy]}. ` : "";
  const note = el("small", "", `Policy ${policy}. ${unit}The lowest is best.`);
  return [el("h3", "", "Candidates", note), table];
}
