// What is shown of the chosen layer.

const LAYER_PLOT_HEIGHT = 64;

/** Returns the line that says how a finding shows in a layer of a run. */
function findingLine(lane, cell) {
  const { severity, rule, layer, evidence } = data.findings[cell.finding];
  const step = data.columns[cell.column];
  const kind = kindOf(cell);
  let opening = `${severity} ${rule} from step ${step}`;
  let rest = layer === lane.title ? `: ${evidence}.` : ", as in other layers.";
  if (cell.followed) {
    opening = `Followed ${layer}`;
    rest = `. The ${rule} is traced to that layer, and shows here from step ${step}.`;
  } else if (!layer) {
    rest = ". The finding is of the run as a whole.";
  }
  return html("p", { class: kind }, html("b", { class: "severity" }, `${symbolOf(kind)} ${opening}`), rest);
}

function numbersTable(lane) {
  const curves = Object.entries(lane.curves);
  const row = (tag, texts) => html("tr", {}, texts.map((text) => html(tag, {}, text)));
  const rows = data.columns.map((step, column) =>
    row("td", [String(step), ...curves.map(([, values]) => shown(values[column]))]),
  );
  const header = row("th", ["step", ...curves.map(([name]) => name)]);
  return html("table", {}, html("thead", {}, header), html("tbody", {}, rows));
}

function runPanels(lane) {
  const plots = Object.entries(lane.curves).map(([name, values]) =>
    plotRow(name, [{ name, steps: data.columns, values }], LAYER_PLOT_HEIGHT, lane),
  );
  return [firstCells(lane.cells).map((cell) => findingLine(lane, cell)), plots];
}

/** Shows `lane`, or with null says that there is none to show. */
function showDetail(lane) {
  let content = [html("p", { class: "quiet" }, "No layer matches.")];
  if (lane) content = [html("h2", {}, lane.title), isRun ? runPanels(lane) : partPanels(lane)];
  byId("detail").replaceChildren();
  filled(byId("detail"), {}, content);
  if (!isRun) return;
  // Only the table is replaced, so that it stays open.
  byId("numbers").hidden = !lane;
  if (lane) byId("numbers").lastElementChild.replaceChildren(numbersTable(lane));
}
