// Puts the page together.

function startAxis() {
  const frame = svg("svg", { id: "axis", height: isRun ? 34 : 20, "aria-hidden": true });
  byId("ruler").append(html("div", { class: "row" }, html("span", { class: "quiet" }, data.axis), frame));
  drawAxis(frame);
  window.addEventListener("resize", () => drawAxis(frame));
}

function readOut() {
  byId("readout").textContent = readoutText();
  for (const row of document.querySelectorAll(".plot:not(.strip)")) row.readOut();
}

/** Lets each finding unfold to its rule's explanation, and link to its layer. */
function startFindings() {
  for (const details of document.querySelectorAll("details[data-rule]")) {
    const explanation = byId(`explain-${details.dataset.rule}`).content;
    details.addEventListener("toggle", () => details.append(explanation.cloneNode(true)), { once: true });
  }
  const inMap = new Set(data.lanes.flatMap((lane) => lane.cells.map((cell) => cell.finding)));
  for (const item of document.querySelectorAll("[data-finding]")) {
    const finding = Number(item.dataset.finding);
    if (!inMap.has(finding) || !data.findings[finding].layer) continue;
    const place = item.querySelector(".place");
    const link = html("a", { class: "place", href: "#detail" }, place.textContent);
    link.addEventListener("click", () => reveal(laneOf(finding)));
    place.replaceWith(link);
  }
}

/** Returns the lane of the first error that has one, or else of the first warning, or the first. */
function openingLane() {
  for (const finding of data.ranking) {
    const lane = laneOf(finding);
    if (lane) return lane;
  }
  return data.lanes[0] ?? null;
}

startFindings();
if (isRun) {
  const longest = greatest([0, ...data.lanes.map((lane) => lane.title.length)]);
  // In rem, since the unit ch is wider in the bold lane, which would then leave the axis.
  byId("timeline").style.setProperty("--longest", `${0.56 * longest}rem`);
  filled(byId("overview"), {}, overviewRows());
}
filled(map, {}, [...buttons.values()]);
reveal(openingLane());
if (!isRun && chosen) moveCursor(chosen.cells[0]?.column ?? 0, chosen);
startAxis();
document.addEventListener("cursor", readOut);
readOut();
