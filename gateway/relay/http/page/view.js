// Builds the page's elements. Strings only ever become text nodes.

export const $ = (selector) => document.querySelector(selector);

export function el(tag, className = "", ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

const orDash = (format) => (value) => (value == null ? "–" : format(value));

export const count = orDash((value) => value.toLocaleString("en"));
export const some = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;
export const percent = orDash((share) => `${(100 * share).toFixed(1)}%`);
export const milliseconds = orDash((ms) =>
  ms < 1000 ? `${ms.toFixed(ms < 10 ? 1 : 0)}\u00a0ms` : `${(ms / 1000).toFixed(2)}\u00a0s`,
);

export function duration(seconds) {
  const units = [["d", 86400], ["h", 3600], ["min", 60]];
  const [unit, size] = units.find(([, size]) => seconds >= 2 * size) ?? ["s", 1];
  return `${Math.round(Math.max(seconds, 0) / size)} ${unit}`;
}

/** Both times are the gateway's, since the browser's clock may be wrong. */
export const age = (time, now) => duration((Date.parse(now) - Date.parse(time)) / 1000);

export const clock = (time) => new Date(time).toLocaleTimeString("en-GB");
export const dateAndClock = (time) =>
  new Date(time).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "long" });

export function hasSelection(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.containsNode(node, true);
}

/**
 * Gives a node new children, and returns whether it did. An unchanged one is left alone, or a screen
 * reader would read it out again. So is one whose text the user is selecting.
 */
export function draw(node, ...children) {
  const fresh = node.cloneNode();
  fresh.append(...children.filter((child) => child !== ""));
  if (fresh.isEqualNode(node) || hasSelection(node) || node.matches(":active")) return false;
  node.replaceChildren(...fresh.childNodes);
  return true;
}

/** For the page's notes on itself, which must be true even while they are selected. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export function showSection(selector, shown) {
  $(selector).closest("section").hidden = !shown;
}

/** The gateway writes commands and settings between backticks, as words of a sentence. */
export const withCode = (text) =>
  text.split(/(?<!\S)`([\w .:/=-]+)`(?=[\s.,:;)]|$)/).map((part, n) => (n % 2 ? el("code", "", part) : part));

/** A name, with smaller facts under it. Those that are not known are left out. */
export const withFacts = (name, ...facts) =>
  el("span", "", name, el("small", "under", ...withCode(facts.filter(Boolean).join(" · "))));

const STATES = {
  ready: "good", starting: "warn", draining: "warn", paused: "warn", updating: "warn", waking: "warn",
  asleep: "", idle: "", stopped: "",
};
const ENDINGS = { served: "good", retried: "warn", refused: "warn", left: "", failed: "bad" };

export const stateBadge = (state) => el("span", `badge ${STATES[state] ?? "bad"}`, state);

export function outcomeBadge({ status, ending }) {
  const hidden = status < 400 && ending !== "served"; // The status does not show it.
  return el("span", `badge ${ENDINGS[ending]}`, hidden ? `${status} ${ending}` : status);
}

/** A bar that fills with the cached share, and its figure. */
export const hitBar = (share) => bar(share, "bar");
/** A part of a whole, in colours that do not suggest a hit rate. */
export const shareBar = (share) => bar(share, "bar share");

function bar(share, kind) {
  if (share == null) return "–";
  const fill = el("span");
  fill.style.width = `${100 * share}%`;
  return el("span", "hit", el("span", kind, fill), el("span", "", percent(share)));
}

/**
 * `columns` holds [title, cell(item), class]. A column of the class "optional" is left out if it has
 * only dashes. `caption` says what the table leaves out. Returns a row for each item.
 */
export function fillTable(table, allColumns, items, caption = "") {
  const columns = allColumns.filter(
    ([, cell, kind]) => !kind?.includes("optional") || items.some((item) => cell(item) !== "–"),
  );
  const head = el("tr", "", ...columns.map(([title, , kind]) => el("th", kind, title)));
  const cellOf = (item) => ([title, cell, kind]) => {
    const node = el("td", kind, cell(item));
    node.dataset.title = title; // Shown beside it where the table is too narrow for a head.
    if (node.textContent === "–") node.classList.add("blank");
    return node;
  };
  const rows = items.map((item) => el("tr", "", ...columns.map(cellOf(item))));
  const note = caption && el("caption", "quiet", caption);
  draw(table, note, el("thead", "", head), el("tbody", "", ...rows));
  return rows;
}

/** A line through each run of known values, on a scale from 0 to `top`. */
export function sparkline(values, top = Math.max(...values, 1e-9)) {
  const shape = (tag, attributes) => {
    const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
    return node;
  };
  const runs = [];
  values.forEach((value, x) => {
    if (value == null) return;
    if (values[x - 1] == null) runs.push([]);
    const y = 39 - (37 * value) / top;
    runs.at(-1).push([x + 0.25, y], [x + 0.75, y]); // So that a value alone shows too.
  });
  const viewBox = `0 0 ${values.length} 40`;
  const svg = shape("svg", { viewBox, preserveAspectRatio: "none", "aria-hidden": true });
  for (const points of runs) {
    const area = [[points[0][0], 40], ...points, [points.at(-1)[0], 40]];
    svg.append(shape("polygon", { points: area.join(" ") }));
    svg.append(shape("polyline", { points: points.join(" ") }));
  }
  return svg;
}
