// One request: its tokens, cached or computed, and the replicas that it could have gone to.

import { count, el, fillTable, milliseconds, statusBadge } from "./view.js";

const NOT_COSTS = ["replica", "score", "cached_tokens", "in_flight", "error"];

export function requestView(request) {
  const warnings = request.warnings.map((name) => {
    const more = request.details[name];
    return el("p", "note", el("b", "", name), more ? ` ${JSON.stringify(more)}` : "");
  });
  return [
    el("h2", "", "Request", statusBadge(request.status), el("small", "mono", request.request_id)),
    facts(request),
    ...warnings,
    ...prompt(request),
    ...candidates(request),
  ];
}

function byTier(tiers) {
  const parts = Object.entries(tiers ?? {}).filter(([, tokens]) => tokens);
  if (parts.every(([tier]) => tier === "gpu")) return "";
  return ` (${parts.map(([tier, tokens]) => `${tier} ${count(tokens)}`).join(", ")})`;
}

function facts(request) {
  const entries = {
    Route: request.route,
    Cached: `${count(request.cached_tokens)} of ${count(request.prompt_tokens)}`,
    Expected: count(request.expected_cached_tokens) + byTier(request.expected_tiers),
    Queue: milliseconds(request.queue_ms),
    "First token": milliseconds(request.first_token_ms),
    Total: milliseconds(request.total_ms),
  };
  const fact = ([name, value]) => el("div", "", el("dt", "", name), el("dd", "", value));
  return el("dl", "", ...Object.entries(entries).map(fact));
}

function prompt({ prompt, cached_tokens: cached }) {
  if (!prompt) {
    const why = "Its tokens are not kept: the token log is off or samples, or they were not known.";
    return [el("h3", "", "Prompt"), el("p", "quiet", why)];
  }
  const box = el("div", "tokens mono");
  box.tabIndex = 0;
  let next = 0;
  for (const { start, ids, texts } of prompt.parts) {
    if (start > next) box.append(el("div", "gap", `${count(start - next)} tokens left out`));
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

function candidates({ decision: { policy, candidates }, replica }) {
  if (!candidates?.length) return [];
  const figure = (value) => (typeof value === "number" ? value.toFixed(3) : "–");
  const costs = [...new Set(candidates.flatMap(Object.keys))].filter((k) => !NOT_COSTS.includes(k));
  const columns = [
    ["Replica", (c) => c.replica + (c.error ? ` (${c.error})` : "")],
    ["Score", (c) => figure(c.score), "number"],
    ["Cached", (c) => count(c.cached_tokens), "number"],
    ["In flight", (c) => count(c.in_flight), "number"],
    ...costs.map((cost) => [cost, (c) => figure(c[cost]), "number quiet"]),
  ];
  const table = el("table", "candidates");
  fillTable(table, columns, candidates).forEach((row, n) => {
    row.classList.toggle("chosen", candidates[n].replica === replica);
  });
  const note = el("small", "", `policy ${policy}; the lowest score is best`);
  return [el("h3", "", "Candidates", note), el("div", "scroll", table)];
}
