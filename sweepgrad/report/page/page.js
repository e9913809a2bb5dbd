// Puts the page together. The text is drawn at once, and the plots when the megabytes of Plotly after it are read.

const SELECTION = [...FILTERS, "chosen"];
const refits = [];

// As `follow`, for what is fitted to the window's width.
function followFitted(names, draw) {
  follow(names, draw);
  refits.push(draw);
}

function drawHeader() {
  const asked = cells.filter((cell) => cell.asked);
  fill(byId("folder"), sweep.title !== sweep.name && sweep.name);
  fill(byId("tally"), sweep.tally);
  fill(byId("sweep-command"), commandBox(sweep.command));
  fill(byId("setting"), sweep.setting);
  if (asked.length === 1) {
    const logged = [...asked, ...cells.filter((cell) => !cell.asked)].filter((cell) => cell.logs.length);
    fill(byId("logs"), logged.map((cell) => [cell.asked ? "Logs: " : "Logs of the reference: ", logLinks(cell), ". "]));
  }
}

drawHeader();
if (sweep.answer.length || sweep.see_also) drawAnswer();
if (sweep.side_by_side.length) drawCommands();
fill(byId("two-scripts"), sweep.two_scripts);
if (sweep.provenance.length) {
  fill(byId("provenance"), el("div", { class: "heading" }, el("h2", {}, "Code and machine")), el("div", { class: "card" }, facts(sweep.provenance)));
}
follow(["findings"], drawFindings);
follow(["notes"], drawRemarks);
startBar();
startCurves();
if (seedGroups.length) followFitted([...SELECTION, "seeds_sort", "seeds_rows"], startSeeds());
followFitted([...SELECTION, "sort", "rows", "open"], drawTable);
followFitted(["across"], drawMap);
follow(SELECTION, markMap);
follow(["chosen"], drawChosen);
addEventListener("scroll", keepMapHeadings);

addEventListener("DOMContentLoaded", () => {
  const due = new Set();
  let waiting;
  // A click shows on the map before the slower plots follow, and a run of clicks redraws them once.
  function drawSoon() {
    document.body.setAttribute("aria-busy", true);
    clearTimeout(waiting);
    waiting = setTimeout(() => {
      for (const draw of due) draw();
      due.clear();
      document.body.setAttribute("aria-busy", false);
    }, 30);
  }
  for (const panel of panels) {
    const draw = () => drawCurves(panel);
    followFitted([...SELECTION, "x", panel.side, `${panel.side}_scale`, `${panel.side}_zoom`], () => due.add(draw));
  }
  followFitted([...SELECTION, "errors_zoom"], () => due.add(drawErrors));
  followFitted([...SELECTION, "costs_zoom"], () => due.add(drawCosts));
  listeners.push(drawSoon);
  drawSoon();

  let width = innerWidth;
  addEventListener("resize", () => {
    if (width === innerWidth) return;
    width = innerWidth;
    for (const draw of refits) draw();
    drawSoon();
  });
});
