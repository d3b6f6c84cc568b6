// The arrays of one layer in `check`, each with its own status and its range of eigenvalues.

const RANGE_TICKS = 6;

function rangeWords({ low, high, damping, floor, is_bound: isBound }) {
  if (low === 0 && high === 0) return "Every eigenvalue is zero.";
  const extent = isBound ? "Eigenvalues were not computed. Bounds keep them" : "Eigenvalues go";
  const sentences = [`${extent} from ${shown(low)} to ${shown(high)}.`];
  if (low < -floor && !isBound) sentences.push("That is below zero by more than rounding.");
  sentences.push(`The noise floor is ${shown(floor)}${damping ? `, and the damping ${shown(damping)}` : ""}.`);
  return sentences.join(" ");
}

function rangeDrawing({ low, high, damping, floor, is_bound: isBound }) {
  if (![low, high, floor].every(isNumber) || floor <= 0) return [];
  const shift = isNumber(damping) ? damping : 0;
  const start = low < 0 ? Math.min(low, -floor) : 0;
  const scale = signedLogScale(start, Math.max(high, shift, floor), floor, RANGE_TICKS);
  const x = (value) => percent(scale.at(value));
  const box = (from, to) => ({ x: x(from), width: percent(Math.max(0.006, scale.at(to) - scale.at(from))) });
  const line = (value, attributes) => svg("line", { x1: x(value), x2: x(value), ...attributes });
  const shapes = [
    svg("rect", { class: "noise", y: 2, height: 24, ...box(Math.max(start, -floor), floor) }),
    svg("line", { class: "grid", x1: 0, x2: "100%", y1: 26, y2: 26 }),
    scale.ticks.map((tick) => [line(tick, { class: "tick", y1: 26, y2: 30 }), centred(shown(tick), x(tick), 41)]),
    svg("rect", { class: isBound ? "bar bound" : "bar", y: 9, height: 10, ...box(low, high) }),
  ];
  if (low < -floor && !isBound) {
    shapes.push(svg("rect", { class: "negative", y: 9, height: 10, ...box(low, Math.min(high, -floor)) }));
  }
  if (low < 0) shapes.push(line(0, { class: "tick zero", y1: 0, y2: 26 }));
  if (shift) shapes.push(line(shift, { class: "damping", y1: 0, y2: 28 }));
  return svg("svg", { height: 44, "aria-hidden": true }, shapes);
}

function statusOf(part) {
  const severities = part.findings.map((index) => data.findings[index].severity);
  return ["error", "warning"].find((severity) => severities.includes(severity)) ?? "ok";
}

function partPanel(part) {
  const status = statusOf(part);
  const name = data.columns.length > 1 ? `${data.columns[part.column]}:${part.name}` : part.name;
  const findings = part.findings.map((index) => {
    const { severity, rule, evidence } = data.findings[index];
    return html("p", { class: severity }, html("b", { class: "severity" }, `${SYMBOLS[severity]} ${severity} ${rule}`), `: ${evidence}.`);
  });
  const remark = part.span ? rangeWords(part.span) : part.remark;
  return html(
    "div",
    { class: `part ${status}` },
    html("h3", {}, name),
    findings.length ? findings : html("p", {}, html("b", { class: "severity" }, `${SYMBOLS.ok} ok`)),
    part.span ? rangeDrawing(part.span) : [],
    remark ? html("p", { class: "quiet" }, remark) : [],
  );
}

/** Returns a panel for each of a lane's parts, the worst first, and the key to their drawings. */
function partPanels(lane) {
  const rank = (part) => Object.keys(SYMBOLS).indexOf(statusOf(part));
  const panels = [...lane.parts].sort((a, b) => rank(a) - rank(b)).map(partPanel);
  if (!panels.some((panel) => panel.querySelector("svg"))) return panels;
  const key = "The bar is the range of eigenvalues, the shade is the noise floor, and the dashes are the damping.";
  return [html("p", { class: "legend quiet" }, key), panels];
}
