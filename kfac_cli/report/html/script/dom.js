// The report's data, and how elements and numbers are written.
// Names only ever become text nodes, so none can be read as markup.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const isRun = data.axis === "step";

// The parser knows SVG's namespace, so the page need not spell out an address.
const SVG = document.createRange().createContextualFragment("<svg/>").firstChild.namespaceURI;

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat(Infinity)) node.append(child);
  return node;
}

function html(tag, attributes, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

function svg(tag, attributes, ...children) {
  return filled(document.createElementNS(SVG, tag), attributes, children);
}

/** Returns SVG text that is centred on x. */
function centred(text, x, y, attributes = {}) {
  return svg("text", { x, y, "text-anchor": "middle", ...attributes }, text);
}

/** Returns a share of a drawing's width, from 0 to 1, as an SVG length. */
const percent = (share) => `${(100 * share).toFixed(3)}%`;

/** A value is a number, a word such as "NaN", or null where there is none. */
const isNumber = (value) => typeof value === "number";

/** Returns a value as text, with every digit that it has. From `large` on it gets an exponent. */
function shown(value, large = 1e6) {
  if (!isNumber(value)) return value ?? "–";
  const size = Math.abs(value);
  if (size === 0 || (size >= 1e-3 && size < large)) return String(value);
  return value.toExponential().replace("e+", "e");
}

const counted = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;

/** Returns the stretches of equal values, but for null, as { value, first, last }. */
function stretches(values) {
  const all = [];
  values.forEach((value, index) => {
    if (all.length && all.at(-1).value === value) all.at(-1).last = index;
    else all.push({ value, first: index, last: index });
  });
  return all.filter(({ value }) => value !== null);
}
