// How findings are marked and worded. A cell is { column, finding, followed }.

const SYMBOLS = { error: "✕", warning: "▲", ok: "✓" };
const FOLLOWED = "○";
// The kinds of mark, as CSS classes. Of several in one place, the first of these is drawn.
const KINDS = ["error", "error followed", "warning", "warning followed"];
const STRIP_HEIGHT = 24;

function kindOf(cell) {
  const { severity } = data.findings[cell.finding];
  return cell.followed ? `${severity} followed` : severity;
}

const symbolOf = (kind) => SYMBOLS[kind] ?? FOLLOWED;

/** Returns the kind of mark for each column, or null. */
function kindsByColumn(cells) {
  const kinds = positions.map(() => null);
  for (const cell of cells) {
    const kind = kindOf(cell);
    const other = kinds[cell.column];
    if (other === null || KINDS.indexOf(kind) < KINDS.indexOf(other)) kinds[cell.column] = kind;
  }
  return kinds;
}

/** Returns a tint over each marked stretch of columns. */
function tints(cells) {
  return stretches(kindsByColumn(cells)).map(({ value, first, last }) =>
    svg("rect", { class: `tint ${value}`, height: "100%", ...between(edge(first), edge(last + 1)) }),
  );
}

/** Returns a symbol in each marked column, or without room for that, where each stretch begins. */
function symbols(cells) {
  const kinds = kindsByColumn(cells);
  const hasRoom = positions.length <= ROOMY_COLUMNS / 2;
  return kinds.flatMap((kind, column) => {
    if (kind === null || (!hasRoom && kind === kinds[column - 1])) return [];
    return centred(symbolOf(kind), xOf(positions[column]), 17, { class: `mark ${kind}`, "data-column": column });
  });
}

/** Returns a few words for a cell, such as "error blow-up". */
function cellWords(cell) {
  const { severity, rule, layer } = data.findings[cell.finding];
  return cell.followed ? `followed ${layer} (${rule})` : `${severity} ${rule}`;
}

/** Returns the words for all that shows in one column. */
function columnWords(cells, column) {
  const here = cells.filter((cell) => cell.column === column);
  return [...new Set(here.map(cellWords))].join(", ") || "no finding";
}

/** Returns the first cell of each finding, with the errors first. */
function firstCells(cells) {
  const first = new Map();
  for (const cell of cells) if (!first.has(cell.finding)) first.set(cell.finding, cell);
  return [...first.values()].sort((a, b) => KINDS.indexOf(kindOf(a)) - KINDS.indexOf(kindOf(b)));
}

/** Returns the sentence for the cursor: the checkpoint or source, and the lane that it is in. */
function readoutText() {
  const column = positions.indexOf(cursor.position);
  if (column < 0) return `Step ${cursor.position}, which has no checkpoint.`;
  const sentences = [];
  if (isRun) {
    const good = cursor.position === data.lastGood ? ", the last good checkpoint" : "";
    sentences.push(`Step ${cursor.position}${good}: ${columnWords(data.cells, column)}.`);
  } else if (cursor.lane) {
    sentences.push(`In ${data.columns[column]},`);
  }
  if (cursor.lane) {
    const isThere = cursor.lane.scores[column] !== null;
    sentences.push(`${cursor.lane.title}: ${isThere ? columnWords(cursor.lane.cells, column) : "not there"}.`);
  }
  const changes = data.changes.filter(({ step }) => step === cursor.position);
  return [...sentences, ...changes.map(({ text }) => `◆ ${text}.`)].join(" ");
}
