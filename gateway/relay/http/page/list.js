// The list of recent requests, and its filters.

import { get } from "./api.js";
import {
  $, clock, count, el, fillTable, hasSelection, hitBar, milliseconds, outcomeBadge, setText,
} from "./view.js";

const form = $("#filters");
const filters = () => Object.fromEntries([...new FormData(form)].filter(([, value]) => value));

let listed = { asked: null, ids: [] };

export async function fetchRequests() {
  const chosen = filters();
  return { ...(await get("requests", chosen)), asked: JSON.stringify(chosen) };
}

/** A choice stays on offer while it is chosen, even if its replica or key has gone. */
export function offerFilters({ models, replicas, keys }) {
  const names = { model: models.map((m) => m.name), replica: replicas.map((r) => r.id), key: keys };
  for (const [name, values] of Object.entries(names)) {
    const select = form.elements[name];
    const [any, ...offered] = select.options;
    const { value } = select;
    const wanted = [...new Set([...values, value].filter(Boolean))];
    select.hidden = !wanted.length;
    if (offered.map((option) => option.value).join() === wanted.join()) continue;
    select.replaceChildren(any, ...wanted.map((each) => new Option(each, each)));
    select.value = value;
  }
}

/** Rows must not move from under a mouse, nor take the keyboard's focus or a selection with them. */
function isInUse() {
  const pointed = matchMedia("(hover: hover)").matches && $("#requests tbody tr:hover");
  return pointed || $("#requests :focus-visible") || hasSelection($("#requests"));
}

export function showRequests({ requests, more, asked }) {
  if (asked !== JSON.stringify(filters())) return;
  const ids = requests.map((request) => request.id);
  const fresh = ids.filter((id) => !listed.ids.includes(id)).length;
  const same = asked === listed.asked;
  const held = same && fresh && isInUse();
  setText($("#held"), held ? `The list is held while you are on it. It has ${fresh} newer to show.` : "");
  if (held || (same && ids.join() === listed.ids.join())) return;
  listed = { asked, ids };
  const none = asked === "{}" ? "No request has ended since the start." : "No recent request matches.";
  const table = el("table"); // New filters apply even while text is selected in the old table.
  fillTable(table, columnsFor(filters().replica), requests, requests.length ? "" : none);
  $("#requests").replaceChildren(...table.childNodes);
  setText($("#listed"), more ? `The list scrolls through the newest ${requests.length}. Search to find others.` : "");
  markChosen();
}

export function markChosen() {
  for (const anchor of document.querySelectorAll("#requests a")) {
    anchor.closest("tr").classList.toggle("chosen", anchor.hash === location.hash);
  }
}

function link({ id, time }) {
  const anchor = el("a", "", clock(time));
  anchor.href = `#${encodeURIComponent(id)}`;
  return anchor;
}

const hit = (r) => (r.cached_tokens == null || !r.prompt_tokens ? null : r.cached_tokens / r.prompt_tokens);

/** With a filter by replica, a request that failed there says how, even if another then served it. */
function lastCell(r, replica) {
  const own = r.failed_attempts.find((text) => text.startsWith(`Replica ${replica}: `));
  const error = own ?? r.error;
  if (!error) return hitBar(hit(r));
  const cell = el("span", r.error ? "bad" : "warn", error);
  cell.title = error;
  return cell;
}

const columnsFor = (replica) => [
  ["Time", link],
  ["Status", outcomeBadge],
  ["Replica", (r) => r.replica ?? "–", "name numbered"],
  ["Key", (r) => r.key ?? "–", "name wide optional"],
  ["Model", (r) => r.model ?? "–", "name wide"],
  ["Tokens", (r) => count(r.prompt_tokens), "number wide"],
  ["First token", (r) => milliseconds(r.first_token_ms), "number middling"],
  ["Cached, or the error", (r) => lastCell(r, replica), "rest"],
];

$("#requests").onclick = ({ target }) => {
  const anchor = target.closest("tr")?.querySelector("a");
  if (anchor && !hasSelection($("#requests"))) location.hash = anchor.hash;
};
form.onsubmit = (event) => event.preventDefault();
// The poll reports a gateway that does not answer.
form.oninput = () => fetchRequests().then(showRequests, () => {});
