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
export const percent = orDash((share) => `${(100 * share).toFixed(1)}%`);
export const milliseconds = orDash((ms) =>
  ms < 1000 ? `${ms.toFixed(ms < 10 ? 1 : 0)}\u00a0ms` : `${(ms / 1000).toFixed(2)}\u00a0s`,
);

export function duration(seconds) {
  const units = [["d", 86400], ["h", 3600], ["min", 60]];
  const [unit, size] = units.find(([, size]) => seconds >= 2 * size) ?? ["s", 1];
  return `${Math.round(Math.max(seconds, 0) / size)} ${unit}`;
}

export const clock = (time) => new Date(time).toLocaleTimeString("en-GB");
export const dateAndClock = (time) =>
  new Date(time).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "long" });

/** Unchanged, it is left alone, or a screen reader would read it out again. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

const STATES = {
  ready: "good", starting: "warn", draining: "warn", paused: "warn", asleep: "", stopped: "",
};
const ENDINGS = { served: "good", retried: "warn", refused: "warn", left: "", failed: "bad" };

export const stateBadge = (state) => el("span", `badge ${STATES[state] ?? "bad"}`, state);

export function outcomeBadge({ status, ending }) {
  const hidden = status < 400 && ending !== "served"; // The status does not show it.
  return el("span", `badge ${ENDINGS[ending]}`, hidden ? `${status} ${ending}` : status);
}

/** A bar of cached against computed, with its figure. */
export function hitBar(share) {
  if (share == null) return "–";
  const fill = el("span");
  fill.style.width = `${100 * share}%`;
  return el("span", "hit", el("span", "bar", fill), el("span", "", percent(share)));
}

/** `columns` holds [title, cell(item), class]. Returns a row for each item. */
export function fillTable(table, columns, items) {
  const head = el("tr", "", ...columns.map(([title, , kind]) => el("th", kind, title)));
  const cellOf = (item) => ([title, cell, kind]) => {
    const node = el("td", kind, cell(item));
    node.dataset.title = title; // Shown beside it where the table is too narrow for a head.
    return node;
  };
  const rows = items.map((item) => el("tr", "", ...columns.map(cellOf(item))));
  table.replaceChildren(el("thead", "", head), el("tbody", "", ...rows));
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
