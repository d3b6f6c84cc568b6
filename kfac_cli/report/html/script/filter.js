// The filter above the map.

const filter = byId("filter");
const onlyMarked = byId("marked");

/** Returns all else that a lane is called, on this page or in the checkpoint, in lower case. */
function aliasesOf(lane) {
  const own = firstCells(lane.cells).map(({ finding }) => data.findings[finding]);
  const inFindings = own.filter(({ layer }) => layer === lane.title).flatMap(({ names }) => names);
  const inPanels = lane.parts.map((part) => `${data.columns[part.column]}:${part.name}`);
  return [...lane.aliases, ...inFindings, ...inPanels].map((name) => name.toLowerCase());
}

/** Returns the `lanes` that match `text`, and the one whose very name it is, if there is one. */
function search(lanes, text) {
  if (!text) return { matches: lanes };
  const wanted = text.toLowerCase();
  const exact =
    lanes.find((lane) => lane.title === text) ??
    lanes.find((lane) => lane.title.toLowerCase() === wanted) ??
    lanes.find((lane) => aliasesOf(lane).includes(wanted));
  const matches = lanes.filter((lane) => lane === exact || lane.title.toLowerCase().includes(wanted));
  if (matches.length) return { matches, exact };
  // Arrays' paths share most of their words, so they count only where no title matches.
  return { matches: lanes.filter((lane) => aliasesOf(lane).some((name) => name.includes(wanted))) };
}

/** Returns how many of the layers that the summary counts are among `lanes`. */
function countText(lanes) {
  const tally = (some) => some.reduce((sum, lane) => sum + lane.tally, 0);
  const text = `${tally(lanes)} of ${counted(tally(data.lanes), data.noun)}`;
  const others = lanes.filter((lane) => !lane.tally).length;
  return isRun && others ? `${text}, and ${counted(others, "other parameter")} with a mark` : text;
}

function applyFilter() {
  const candidates = data.lanes.filter((lane) => !onlyMarked.checked || lane.cells.length);
  const { matches, exact } = search(candidates, filter.value.trim());
  const kept = new Set(matches);
  for (const [lane, button] of buttons) button.hidden = !kept.has(lane);
  byId("count").textContent = countText(matches);
  choose(exact ?? (kept.has(chosen) ? chosen : matches[0]) ?? null);
  centreChosen();
}

/** Clears the filter, and chooses `lane`. */
function reveal(lane) {
  filter.value = "";
  onlyMarked.checked = false;
  choose(lane);
  applyFilter();
}

filter.addEventListener("input", applyFilter);
onlyMarked.addEventListener("change", applyFilter);
filter.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || !chosen) return;
  event.preventDefault();
  buttons.get(chosen).focus();
});
