// Puts the page together. The text is drawn at once, and the plots when the megabytes of Plotly after it are read.

const refits = [];

// As `follow`, for what is fitted to the window's width.
function followFitted(names, draw) {
  follow(names, draw);
  refits.push(draw);
}

function drawHeader() {
  const added = cells.filter((cell) => !cell.asked);
  fill(byId("folder"), sweep.title !== sweep.name && sweep.name);
  fill(byId("tally"), sweep.tally);
  fill(byId("sweep-command"), commandBox(sweep.command));
  fill(byId("setting"), added.length && !isOneRun && !sweep.tuning && `The sweep added ${countOf(added)}, which the table lists too. `, sweep.setting);
  if (isOneRun) {
    const logged = [...askedCells, ...added].filter((cell) => cell.logs.length);
    fill(byId("logs"), logged.map((cell) => [cell.asked ? "Logs: " : "Logs of the reference: ", logLinks(cell), ". "]));
  }
}

// One run has nothing to filter or map, and `tune` has its own table.
function hideWhatDoesNotApply() {
  const hidden = isOneRun ? ["bar", "map-section", "scatters"] : sweep.tuning ? ["bar", "map-section", "errors-section"] : [];
  for (const id of hidden) byId(id).hidden = true;
  if (sweep.tuning) fill(byId("cells-section").querySelector("h2"), "Layouts that were verified");
}

follow(["theme"], applyTheme);
picker(byId("theme"), "theme");
hideWhatDoesNotApply();
drawHeader();
if (sweep.answer.length || sweep.see_also) drawAnswer();
if (sweep.tuning) drawLayouts();
if (sweep.side_by_side.length) drawCommands();
if (isOneRun && askedCells[0].checks.length) drawChecks(askedCells[0]);
fill(byId("two-scripts"), sweep.two_scripts);
if (sweep.provenance.length) {
  fill(byId("provenance"), el("div", { class: "heading" }, el("h2", {}, "Code and machine")), el("div", { class: "card" }, facts(sweep.provenance)));
}
follow(["findings"], drawFindings);
follow(["notes"], drawRemarks);
startBar();
startCurves();
if (seedGroups.length) followFitted([...FILTERS, "seeds_sort", "seeds_rows"], startSeeds());
followFitted([...FILTERS, "sort", "rows", "open"], drawTable);
followFitted(["across"], drawMap);
follow(SELECTION, markMap);
follow(["chosen"], drawChosen);
follow(["chosen"], tickBoxes);
addEventListener("scroll", keepMapHeadings);
showWhatWasShared();

addEventListener("DOMContentLoaded", () => {
  const due = new Set();
  let waiting;
  // A click shows on the map before the slower plots follow, and a run of clicks redraws them once.
  function drawSoon() {
    document.body.setAttribute("aria-busy", true);
    clearTimeout(waiting);
    waiting = setTimeout(() => {
      inPlace(() => due.forEach((draw) => draw()));
      due.clear();
      document.body.setAttribute("aria-busy", false);
    }, 30);
  }
  const plots = panels.map((panel) => [panel.followed, () => drawPanel(panel)]);
  if (sweep.tuning) plots.push([COSTS_PARTS, drawLayoutCosts]);
  else if (!isOneRun) plots.push([ERRORS_PARTS, drawErrors], [COSTS_PARTS, drawCosts]);
  for (const [names, draw] of plots) followFitted(names, () => due.add(draw));
  listeners.push(drawSoon);
  drawSoon();

  function drawAll() {
    inPlace(() => refits.forEach((draw) => draw()));
    drawSoon();
  }
  systemIsDark.addEventListener("change", () => {
    applyTheme();
    drawAll();
  });
  let width = innerWidth;
  addEventListener("resize", () => {
    if (width === innerWidth) return;
    width = innerWidth;
    drawAll();
  });
});
