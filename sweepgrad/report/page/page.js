// Puts the page together. The text is drawn at once, and the plots when the megabytes of Plotly after it are read.

fill(byId("tally"), sweep.tally);
fill(byId("sweep-command"), commandBox(sweep.command));
fill(byId("setting"), sweep.setting);
drawFindings();
drawRemarks();
startBar();
drawMap();
startCurves();
view.listeners.push(markMap, drawChosen, drawTable);
changed();

addEventListener("DOMContentLoaded", () => {
  let waiting;
  // A click shows on the map before the slower plots follow, and a run of clicks redraws them once.
  function drawPlots() {
    document.body.setAttribute("aria-busy", true);
    clearTimeout(waiting);
    waiting = setTimeout(() => {
      drawCurves();
      drawErrors();
      drawCosts();
      document.body.setAttribute("aria-busy", false);
    }, 30);
  }
  view.listeners.push(drawPlots);
  drawPlots();
});
