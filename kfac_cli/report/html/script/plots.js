// Plots against the step. A line is { name, steps, values }.

const PLOT_MARGIN = 9;
// The band at the top of a plot for NaN and Inf, which have no height on its scale.
const BAND_HEIGHT = 16;
const PIXELS_A_LEVEL = 18;

/** Returns a line's path, which breaks wherever it has no number, and its dots. */
function lineShapes({ steps, values }, yOf, height) {
  const moves = [];
  const dots = [];
  values.forEach((value, i) => {
    if (!isNumber(value)) return;
    const isJoined = isNumber(values[i - 1]);
    moves.push(`${isJoined ? "L" : "M"}${(1000 * shareOf(steps[i])).toFixed(2)} ${yOf(value).toFixed(2)}`);
    const isAlone = !isJoined && !isNumber(values[i + 1]);
    if (isAlone || values.length <= ROOMY_COLUMNS) {
      dots.push(svg("circle", { class: "dot", cx: xOf(steps[i]), cy: yOf(value), r: 2.5 }));
    }
  });
  // A path takes no percentages, so it lies in a frame that is stretched to the plot's width.
  const frame = { viewBox: `0 0 1000 ${height}`, preserveAspectRatio: "none", width: "100%", height };
  return [svg("svg", frame, svg("path", { class: "curve", d: moves.join("") })), dots];
}

/** Returns a band with the word for each stretch of NaN or Inf in a line. */
function nonFiniteBands({ steps, values }) {
  const words = values.map((value) => (typeof value === "string" ? value : null));
  return stretches(words).map(({ value, first, last }) => [
    svg("rect", { class: "tint error", y: 2, height: BAND_HEIGHT - 2, ...between(steps[first], steps[last]) }),
    centred(value, xOf((steps[first] + steps[last]) / 2), BAND_HEIGHT - 3, { class: "word error non-finite" }),
  ]);
}

/** Returns a row with a plot of `lines`, whose label reads out their values at the cursor. */
function plotRow(title, lines, height, lane = null) {
  const values = lines.flatMap((line) => line.values);
  const numbers = values.filter(isNumber);
  const top = PLOT_MARGIN + (values.some((value) => typeof value === "string") ? BAND_HEIGHT : 0);
  const bottom = height - PLOT_MARGIN;
  const levels = Math.max(2, Math.round((bottom - top) / PIXELS_A_LEVEL));
  const scale = numbers.length ? scaleFor(numbers, levels) : { ticks: [] };
  const yOf = (value) => bottom - (bottom - top) * scale.at(value);
  const grid = scale.ticks.map((tick) => [
    svg("line", { class: "grid", x1: 0, x2: "100%", y1: yOf(tick), y2: yOf(tick) }),
    svg("text", { x: -5, y: yOf(tick) + 4, "text-anchor": "end" }, shown(tick, 1e4)),
  ]);
  const shapes = lines.map((line, i) => svg("g", { class: `line${i}` }, lineShapes(line, yOf, height), nonFiniteBands(line)));
  const readings = lines.map((_, i) => html("span", { class: `value line${i}` }));
  const name = html("span", {}, html("b", {}, title), scale.isLog ? html("span", { class: "quiet" }, " (log)") : []);
  const row = html(
    "div",
    { class: "row plot", tabindex: 0, role: "group", "aria-label": title },
    html("span", { class: "label" }, name, readings),
    drawing(height, grid, shapes),
  );
  row.readOut = () =>
    lines.forEach((line, i) => {
      const value = shown(line.values[line.steps.indexOf(cursor.position)]);
      readings[i].textContent = lines.length === 1 && line.name === title ? value : `${line.name} ${value}`;
    });
  row.readOut();
  const stops = new Set([...positions, ...lines.flatMap((line) => line.steps)]);
  steerCursor(row, [...stops].sort((a, b) => a - b), lane);
  return row;
}

/** Returns a row of symbols on the axis. */
function stripRow(id, title, shapes) {
  const label = html("span", { class: "label" }, html("b", {}, title));
  const attributes = { id, class: "row plot strip", tabindex: 0, role: "group", "aria-label": title };
  const row = html("div", attributes, label, drawing(STRIP_HEIGHT, shapes));
  steerCursor(row, positions);
  return row;
}

/** Returns the rows above the map: the loss, the rate, the changed settings and the checkpoints. */
function overviewRows() {
  const rows = data.plots.map(({ title, lines }) => plotRow(title, lines, title === "loss" ? 112 : 72));
  if (data.changes.length) {
    const diamonds = data.changes.map(({ step }) => centred("◆", xOf(step), 17, { class: "change" }));
    rows.push(stripRow("changes", "changed settings", diamonds));
  }
  const kinds = kindsByColumn(data.cells);
  const unmarked = positions.filter((_, column) => kinds[column] === null);
  const ticks = unmarked.map((step) => upright(step, { class: "tick", y1: 8, y2: 16 }));
  rows.push(stripRow("checkpoints", "checkpoints", [tints(data.cells), ticks, symbols(data.cells)]));
  return rows;
}
