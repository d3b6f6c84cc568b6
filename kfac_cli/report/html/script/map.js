// The map: a button for each layer, with a bar and any mark in each column.

const BAR_LEVELS = 5;
// The share of the distance to its nearer neighbour that a bar reaches to either side.
const BAR_REACH = 0.4;

const map = byId("map");
let chosen = null;

/** Returns a lane's bars. One in a marked column has the mark's colour. */
function bars(lane) {
  const kinds = kindsByColumn(lane.cells);
  const levels = lane.scores.map((score) => (score === null ? null : Math.round(score * BAR_LEVELS)));
  // Without room for a bar each, like neighbours share one, which needs far fewer shapes.
  const looks = levels.map((level, column) => (level === null ? null : `${level} ${isRoomy ? column : kinds[column]}`));
  return stretches(looks).map(({ first, last }) => {
    const share = levels[first] / BAR_LEVELS;
    const height = 2 + (STRIP_HEIGHT - 5) * share;
    const reach = BAR_REACH * spacing(first);
    const box = isRoomy ? between(positions[first] - reach, positions[first] + reach) : between(edge(first), edge(last + 1));
    const look = kinds[first] ? { class: `tint ${kinds[first]}` } : { class: "bar", opacity: 0.4 };
    return svg("rect", { y: STRIP_HEIGHT - 1 - height, height, ...look, ...box });
  });
}

function laneButton(lane) {
  const words = new Set(firstCells(lane.cells).map(cellWords));
  const button = html(
    "button",
    { class: "row lane", type: "button", tabindex: -1, "aria-pressed": false, "aria-label": [lane.title, ...words].join(", ") },
    html("span", { class: "label" }, lane.title),
    drawing(STRIP_HEIGHT, tints(lane.cells), bars(lane), symbols(lane.cells)),
  );
  button.addEventListener("click", () => choose(lane));
  steerCursor(button, positions, lane);
  return button;
}

const buttons = new Map(data.lanes.map((lane) => [lane, laneButton(lane)]));
const visibleLanes = () => data.lanes.filter((lane) => !buttons.get(lane).hidden);

/** Makes `lane` the one that is shown, or with null none. */
function choose(lane) {
  if (chosen) filled(buttons.get(chosen), { "aria-pressed": false, tabindex: -1 }, []);
  if (lane) filled(buttons.get(lane), { "aria-pressed": true, tabindex: 0 }, []);
  chosen = lane;
  showDetail(lane);
}

/** Scrolls the map, and not the page, so that the chosen lane is in its middle. */
function centreChosen() {
  if (!chosen) return;
  const button = buttons.get(chosen);
  map.scrollTop = button.offsetTop - (map.clientHeight - button.offsetHeight) / 2;
}

/** Returns the lane that a finding is about, or undefined if it shows in none. */
function laneOf(finding) {
  const showing = data.lanes.filter((lane) => lane.cells.some((cell) => cell.finding === finding));
  return showing.find((lane) => lane.title === data.findings[finding].layer) ?? showing[0];
}

map.addEventListener("keydown", (event) => {
  const lanes = visibleLanes();
  const at = lanes.indexOf(chosen);
  const next = lanes[{ ArrowDown: at + 1, ArrowUp: at - 1, Home: 0, End: lanes.length - 1 }[event.key]];
  if (!next) return;
  event.preventDefault();
  choose(next);
  buttons.get(next).focus();
});
