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
  ms < 1000 ? `${ms.toFixed(ms < 10 ? 1 : 0)} ms` : `${(ms / 1000).toFixed(2)} s`,
);

export function duration(seconds) {
  const units = [["d", 86400], ["h", 3600], ["min", 60]];
  const [unit, size] = units.find(([, size]) => seconds >= 2 * size) ?? ["s", 1];
  return `${Math.round(Math.max(seconds, 0) / size)} ${unit}`;
}

const TONES = { ready: "good", starting: "warn", draining: "warn", stopped: "" };

export const stateBadge = (state) => el("span", `badge ${TONES[state] ?? "bad"}`, state);

export function statusBadge(status) {
  const tone = status >= 500 ? "bad" : status >= 400 ? "warn" : "good";
  return el("span", `badge ${tone}`, status);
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
  const rows = items.map((item) =>
    el("tr", "", ...columns.map(([, cell, kind]) => el("td", kind, cell(item)))),
  );
  table.replaceChildren(el("thead", "", head), el("tbody", "", ...rows));
  return rows;
}

/** A line through the values that are known, on a scale from 0 to `top`. */
export function sparkline(values, top = Math.max(...values, 1e-9)) {
  const shape = (tag, attributes) => {
    const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
    return node;
  };
  const points = values.flatMap((value, x) => (value == null ? [] : [[x, 39 - (37 * value) / top]]));
  const viewBox = `0 0 ${values.length - 1} 40`;
  const svg = shape("svg", { viewBox, preserveAspectRatio: "none", "aria-hidden": true });
  if (points.length) {
    const area = [[points[0][0], 40], ...points, [points.at(-1)[0], 40]];
    svg.append(shape("polygon", { points: area.join(" ") }));
    svg.append(shape("polyline", { points: points.join(" ") }));
  }
  return svg;
}
