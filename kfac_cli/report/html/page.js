"use strict";
// Names only ever become text nodes, so none can be read as markup.

const { axis, columns, lanes } = JSON.parse(document.getElementById("data").textContent);
const [map, detail, filter, marked] = ["map", "detail", "filter", "marked"].map((id) =>
  document.getElementById(id),
);
const SYMBOLS = { error: "✕", warning: "▲" };
const LEVELS = 5;
const WIDTH = 400;

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat()) node.append(child);
  return node;
}

const html = (tag, attributes, ...children) =>
  filled(document.createElement(tag), attributes, children);
// The parser knows SVG's namespace, so the page need not spell out an address.
const SVG = document.createRange().createContextualFragment("<svg/>").firstChild.namespaceURI;
const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS(SVG, tag), attributes, children);

const drawable = (value) => typeof value === "number" && value > 0;
const worst = (rules) => (Object.values(rules).includes("error") ? "error" : "warning");

function shown(value) {
  if (typeof value !== "number") return value ?? "-";
  const size = Math.abs(value);
  return size === 0 || (size >= 1e-3 && size < 1e5) ? String(value) : value.toExponential(2);
}

/** Runs of equal values, as [value, first, length], so that 200 columns need few shapes. */
function stretches(values) {
  const found = [];
  values.forEach((value, i) => {
    const last = found.at(-1);
    if (last && last[0] === value) last[2] += 1;
    else found.push([value, i, 1]);
  });
  return found.filter(([value]) => value !== null);
}

function strip(lane) {
  const share = (n) => `${(100 * n) / columns.length}%`;
  const levels = lane.scores.map((x) => (x === null ? null : Math.round(x * LEVELS)));
  const gap = columns.length <= 40 ? 0.06 : 0;
  const cells = gap ? levels.map((x, i) => [x, i, 1]).filter(([x]) => x !== null) : stretches(levels);
  const bars = cells.map(([level, first, length]) => {
    const height = 3 + (21 * level) / LEVELS;
    const opacity = 0.3 + (0.6 * level) / LEVELS;
    const box = { x: share(first + gap), width: share(length - 2 * gap), y: 24 - height, height };
    return svg("rect", { class: "bar", opacity, ...box });
  });
  const severities = columns.map((_, i) => (lane.marks[i] ? worst(lane.marks[i]) : null));
  const marks = stretches(severities).flatMap(([severity, first, length]) => [
    svg("rect", { class: `tint ${severity}`, x: share(first), width: share(length), height: 24 }),
    ...Array.from({ length: gap ? length : 1 }, (_, i) => {
      const x = share(Math.min(Math.max(first + i + 0.5, columns.length / 40), columns.length * 0.975));
      return svg("text", { class: `mark ${severity}`, x, y: 17, "text-anchor": "middle" }, SYMBOLS[severity]);
    }),
  ]);
  return svg("svg", { "aria-hidden": true }, bars, marks);
}

/** Where each rule first fired on a layer. */
function findingsOf(lane) {
  const first = new Map();
  for (const [i, rules] of Object.entries(lane.marks)) {
    for (const [rule, severity] of Object.entries(rules)) {
      const where = axis === "step" ? ` from step ${columns[i]}` : "";
      if (!first.has(rule)) first.set(rule, { severity, text: `${severity} ${rule}${where}` });
    }
  }
  return [...first.values()];
}

/** A map from values to the interval [from, to], with the ticks of a log axis. */
function logScale(values, from, to, most) {
  const logs = values.filter(drawable).map(Math.log10);
  const low = Math.floor(Math.min(...logs));
  const high = Math.max(Math.ceil(Math.max(...logs)), low + 1);
  const step = Math.ceil((high - low) / most);
  const ticks = [];
  for (let power = low; power <= high; power += step) ticks.push(power);
  const place = (power) => from + ((to - from) * (power - low)) / (high - low);
  return { at: (value) => place(drawable(value) ? Math.log10(value) : low), place, ticks };
}

function curve(name, values, lane) {
  const [left, right, top, bottom] = [44, WIDTH - 12, 12, 100];
  const span = columns.at(-1) - columns[0] || 1;
  const x = (i) => left + ((right - left) * (columns[i] - columns[0])) / span;
  if (!values.some(drawable)) return [html("h3", {}, name), html("p", { class: "quiet" }, "No value is above zero.")];
  const y = logScale(values, bottom, top, 4);
  const grid = y.ticks.flatMap((power) => [
    svg("line", { class: "grid", x1: left, x2: right, y1: y.place(power), y2: y.place(power) }),
    svg("text", { x: left - 6, y: y.place(power) + 4, "text-anchor": "end" }, `1e${power}`),
  ]);
  const path = values.map((v, i) => (drawable(v) ? `${drawable(values[i - 1]) ? "L" : "M"}${x(i)} ${y.at(v)}` : ""));
  const points = values.flatMap((value, i) => {
    const severity = lane.marks[i] && worst(lane.marks[i]);
    if (severity && (columns.length <= 40 || !lane.marks[i - 1])) {
      // NaN and Inf have no height, so they stand at the top.
      const at = { x: x(i), y: (typeof value === "string" ? top : y.at(value)) + 5 };
      return svg("text", { class: `mark ${severity}`, "text-anchor": "middle", ...at }, SYMBOLS[severity]);
    }
    return drawable(value) && columns.length <= 40 ? svg("circle", { class: "bar", cx: x(i), cy: y.at(value), r: 2.5 }) : [];
  });
  const ends = [
    svg("text", { x: left, y: bottom + 18 }, `step ${columns[0]}`),
    svg("text", { x: right, y: bottom + 18, "text-anchor": "end" }, String(columns.at(-1))),
  ];
  const frame = { viewBox: `0 0 ${WIDTH} 122`, role: "img", "aria-label": `${name} by step, on a log axis` };
  return [html("h3", {}, name), svg("svg", frame, grid, svg("path", { class: "curve", d: path.join("") }), points, ends)];
}

function numbers(lane) {
  const names = Object.keys(lane.curves);
  const row = (tag, cells) => html("tr", {}, cells.map((cell) => html(tag, {}, cell)));
  const rows = columns.map((step, i) => row("td", [String(step), ...names.map((name) => shown(lane.curves[name][i]))]));
  return html("details", {}, html("summary", {}, "Numbers"), html("table", {}, row("th", ["step", ...names]), rows));
}

function range([name, low, high, damping, floor]) {
  const words = `eigenvalues from ${shown(low)} to ${shown(high)}; noise floor ${shown(floor)}`;
  const text = html("p", { class: "quiet" }, damping ? `${words}; damping ${shown(damping)}` : words);
  if (!drawable(high)) return [html("h3", {}, name), text];
  const x = logScale([Math.max(low, floor / 10), high, damping, floor], 20, WIDTH - 20, 6);
  const start = Math.max(x.at(low), 20);
  const shapes = [
    svg("rect", { class: "noise", x: 20, width: x.at(floor) - 20, y: 2, height: 28 }),
    ...x.ticks.map((power) => svg("text", { x: x.place(power), y: 44, "text-anchor": "middle" }, `1e${power}`)),
    svg("line", { class: "grid", x1: 20, x2: WIDTH - 20, y1: 30, y2: 30 }),
    svg("rect", { class: "bar", x: start, width: Math.max(2, x.at(high) - start), y: 11, height: 10 }),
    damping ? svg("line", { class: "damping", x1: x.at(damping), x2: x.at(damping), y1: 0, y2: 32 }) : "",
  ];
  return [html("h3", {}, name), svg("svg", { viewBox: `0 0 ${WIDTH} 48`, role: "img", "aria-label": words }, shapes), text];
}

function choose(index) {
  const lane = lanes[index];
  buttons.forEach((button, i) => {
    button.setAttribute("aria-pressed", i === index);
    button.tabIndex = i === index ? 0 : -1;
  });
  const curves = ["weight norm", "product of traces", "change"].filter((name) => name in lane.curves);
  const key = "The bar is the range of eigenvalues, the shade the noise floor, and the dashes the damping.";
  detail.replaceChildren(
    html("h2", {}, lane.title),
    ...findingsOf(lane).map(({ severity, text }) => html("p", { class: `severity ${severity}` }, `${SYMBOLS[severity]} ${text}`)),
    ...curves.flatMap((name) => curve(name, lane.curves[name], lane)),
    ...lane.spans.flatMap(range),
    curves.length ? numbers(lane) : html("p", { class: "quiet" }, lane.spans.length ? key : "It has no eigenvalues to show."),
  );
}

const visible = () => buttons.filter((button) => !button.hidden);

function narrow() {
  const wanted = filter.value.trim().toLowerCase();
  lanes.forEach((lane, i) => {
    const plain = marked.checked && !Object.keys(lane.marks).length;
    buttons[i].hidden = plain || !lane.title.toLowerCase().includes(wanted);
  });
  const left = visible();
  document.getElementById("count").textContent = `${left.length} of ${lanes.length}`;
  if (left.length && !left.some((button) => button.tabIndex === 0)) choose(buttons.indexOf(left[0]));
}

const buttons = lanes.map((lane, i) => {
  const label = [lane.title, ...findingsOf(lane).map(({ text }) => text)].join(", ");
  const button = html("button", { class: "lane", type: "button", "aria-label": label }, html("span", {}, lane.title), strip(lane));
  button.addEventListener("click", () => choose(i));
  return button;
});

map.addEventListener("keydown", (event) => {
  const left = visible();
  const at = left.indexOf(document.activeElement);
  const next = left[{ ArrowDown: at + 1, ArrowUp: at - 1, Home: 0, End: left.length - 1 }[event.key]];
  if (!next) return;
  event.preventDefault();
  next.click();
  next.focus();
});

const ends = [...new Set([columns[0], columns.at(-1)])].map((column) => html("span", {}, String(column)));
document.getElementById("axis").append(html("span", {}, axis), html("span", {}, ends));
filled(map, {}, buttons);
filter.addEventListener("input", narrow);
marked.addEventListener("change", narrow);
if (lanes.length) {
  const first = Math.max(0, lanes.findIndex((lane) => lane.title === map.dataset.first));
  choose(first);
  map.scrollTop = buttons[first].offsetTop - buttons[0].offsetTop - map.clientHeight / 2;
}
narrow();
