// The horizontal axis that the map and all plots share, and the cursor that moves along it.

// Up to this many columns, each has room for a bar, a mark and a dot of its own.
const ROOMY_COLUMNS = 40;
const PIXELS_A_TICK = 60;

// Where the columns stand: at their steps, or else side by side.
const positions = isRun ? data.columns : data.columns.map((_, column) => column);
const isRoomy = positions.length <= ROOMY_COLUMNS;

/** Returns the distance from a column to its nearer neighbour. */
function spacing(column) {
  const gaps = [positions[column] - positions[column - 1], positions[column + 1] - positions[column]];
  const real = gaps.filter((gap) => gap > 0);
  return real.length ? least(real) : 1;
}

/** Returns the position half way between a column and the one before it. */
function edge(column) {
  if (column === 0) return positions[0] - spacing(0) / 2;
  if (column === positions.length) return positions.at(-1) + spacing(column - 1) / 2;
  return (positions[column - 1] + positions[column]) / 2;
}

const loggedEnds = data.plots.flatMap((plot) => plot.lines.flatMap(({ steps }) => [steps[0], steps.at(-1)]));
const axisStart = least([edge(0), ...loggedEnds]);
const axisEnd = greatest([edge(positions.length), ...loggedEnds]);
const shareOf = (position) => (position - axisStart) / (axisEnd - axisStart);
const xOf = (position) => percent(shareOf(position));

/** Returns the attributes of a rectangle that reaches from one position to another. */
const between = (from, to) => ({ x: xOf(from), width: percent(shareOf(to) - shareOf(from)) });

function upright(position, attributes) {
  return svg("line", { x1: xOf(position), x2: xOf(position), y1: 0, y2: "100%", ...attributes });
}

/** Returns a drawing on the axis, with the line of the last good checkpoint and the cursor. */
function drawing(height, ...shapes) {
  const guide = data.lastGood === null ? [] : upright(data.lastGood, { class: "guide ok" });
  const pointer = isRun ? upright(cursor.position, { class: "cursor" }) : [];
  return svg("svg", { height, "aria-hidden": true }, guide, pointer, shapes);
}

/** Returns the ticks for an axis that is `width` pixels wide, as { position, text }. */
function axisTicks(width) {
  const most = Math.max(isRun ? 6 : 3, Math.floor(width / PIXELS_A_TICK));
  if (isRun) {
    const steps = roundTicks(Math.max(0, axisStart), axisEnd, most, 1);
    const inThousands = steps.every((step) => step % 1000 === 0);
    return steps.map((step) => ({ position: step, text: inThousands && step ? `${step / 1000}k` : String(step) }));
  }
  const stride = Math.ceil(positions.length / most);
  const shortened = (name) => (name.length > 10 ? `…${name.slice(-9)}` : name);
  const ticks = data.columns.map((source, position) => ({ position, text: shortened(source.split("/").at(-1)) }));
  return ticks.filter(({ position }) => position % stride === 0);
}

/** Returns a label of the verdict. It runs away from the other one, as far as there is room. */
function flag(step, text, tone, side, width) {
  if (step === null) return [];
  const room = text.length * 7;
  const x = shareOf(step) * width;
  const anchored = side === "end" ? Math.max(x + 4, room - 44) : Math.min(x - 4, width - room + 14);
  return svg("text", { class: `word ${tone}`, x: anchored, y: 11, "text-anchor": side }, text);
}

function drawAxis(frame) {
  const width = frame.getBoundingClientRect().width;
  const bottom = Number(frame.getAttribute("height"));
  const ticks = axisTicks(width).map(({ position, text }) => [
    centred(text, xOf(position), bottom - 8, { class: "step" }),
    upright(position, { class: "tick", y1: bottom - 4 }),
  ]);
  const good = flag(data.lastGood, `last good ${data.lastGood} ✓`, "ok", "end", width);
  const bad = flag(data.firstBad, `✕ first bad ${data.firstBad}`, "error", "start", width);
  frame.replaceChildren();
  filled(frame, {}, [ticks, good, bad]);
  if (data.lastGood === null || data.firstBad === null) return;
  // Near an end of the axis both labels are on one side, and must not overlap.
  const overlap = good.getBoundingClientRect().right + 8 - bad.getBoundingClientRect().left;
  if (overlap <= 0) return;
  if (shareOf(data.firstBad) > 0.5) good.setAttribute("dx", -overlap);
  else bad.setAttribute("dx", overlap);
}

/** The position that is read out, and the lane whose marks are. */
const cursor = { position: data.firstBad ?? positions.at(-1), lane: null };

function moveCursor(position, lane = null) {
  Object.assign(cursor, { position, lane });
  for (const line of document.querySelectorAll(".cursor")) {
    filled(line, { x1: xOf(position), x2: xOf(position) }, []);
  }
  document.dispatchEvent(new Event("cursor"));
}

/** Makes the pointer, a tap, the focus and the arrow keys in `row` move the cursor among `stops`. */
function steerCursor(row, stops, lane = null) {
  function nearest(position) {
    return stops.reduce((a, b) => (Math.abs(b - position) < Math.abs(a - position) ? b : a));
  }
  function follow(event) {
    const box = row.querySelector("svg").getBoundingClientRect();
    const share = (event.clientX - box.left) / box.width;
    if (share >= 0) moveCursor(nearest(axisStart + share * (axisEnd - axisStart)), lane);
  }
  row.addEventListener("pointermove", follow);
  row.addEventListener("pointerdown", follow);
  row.addEventListener("focus", () => moveCursor(nearest(cursor.position), lane));
  row.addEventListener("keydown", (event) => {
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!move) return;
    event.preventDefault();
    const here = nearest(cursor.position);
    moveCursor(stops[stops.indexOf(here) + move] ?? here, lane);
  });
}
