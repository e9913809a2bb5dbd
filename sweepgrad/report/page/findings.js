// The top of the page: what was found, and how to fix it.

const FIRST_FINDINGS = 10;
const FIRST_REMARKS = 6;
const NOTHING_COMPARED = "Every cell is its own reference, so no layout was compared.";
const comparesNothing = cells.every((cell) => cell.isOwnReference);

function sourceLines(lines) {
  return lines && lines.split("\n").map((line) => el("div", {}, el("code", {}, line)));
}

function showCurvesOf(some) {
  chooseOnly(some);
  byId("curves").scrollIntoView({ block: "center" });
}

// The answer to the sweep's question, or else its best setting.
function drawAnswer() {
  const best = cellsOf(sweep.best?.cells ?? []);
  const heading = sweep.question ?? (sweep.answer.length ? "Best setting" : "See also");
  fill(byId("answer"),
    el("div", { class: "heading" }, el("h2", {}, heading)),
    el("div", { class: "card" },
      sweep.answer.map((text) => el("p", {}, text)),
      best.length && el("p", {}, el("button", { onclick: () => showCurvesOf(best) }, "Choose the best setting"), " ", faultBadges(best[0])),
      el("p", { class: "note" }, sweep.see_also)));
}

function findingCard(finding, place) {
  const state = finding.kind ?? finding.verdict;
  const onclick = () => showCurvesOf(cells.filter((cell) => cell.findings.includes(place + 1)));
  const evidence = finding.verdict === "failed" ? el("code", {}, finding.evidence) : finding.evidence;
  return el("article", { class: `card finding ${state}` },
    el("div", { class: "title" },
      el("span", { class: "number" }, String(place + 1)),
      el("h3", {}, finding.title),
      finding.kind && badge(state, sweep.kinds[state]),
      !isOneRun && el("button", { onclick }, `Choose ${finding.count}`)),
    facts([
      ["Where", isOneRun ? finding.count !== counted(1, "cell") && finding.count : el("code", {}, finding.where)],
      ["Line", sourceLines(finding.lines)],
      [finding.kind ? "Evidence" : "Why", [evidence, finding.cells > 1 && el("small", {}, `from ${shortened(finding.example, 160)}`)]],
      ["Effect", finding.effect],
      ["Fix", finding.fix && el("b", {}, finding.fix)],
      ["Log", finding.log && [fileLink(finding.log), folded("Traceback", finding.traceback, `finding ${place}`)]],
    ]));
}

function nothingFound() {
  const count = (state) => cells.filter((cell) => cell.asked && cell.state === state).length;
  const card = (state, text) => el("p", { class: `card finding ${state}` }, text);
  if (count("unfinished")) return card("unfinished", `Nothing so far. ${counted(count("unfinished"), "cell")} still to be judged.`);
  if (count("unreferenced")) return card("unreferenced", `No fault was found, but ${counted(count("unreferenced"), "cell")} had no reference to be compared with.`);
  if (comparesNothing) return card("equivalent", NOTHING_COMPARED);
  if (sweep.tuning) return card("equivalent", "Every layout that was verified trains as one process does.");
  return card("equivalent", isOneRun ? "No difference was found." : "No difference was found: every cell is equivalent.");
}

remember("findings", oneOf(["first", "all"]));
remember("notes", oneOf(["first", "all"]));

function drawFindings() {
  const most = view.findings === "all" ? Infinity : FIRST_FINDINGS;
  const hidden = sweep.findings.length - most;
  fill(byId("findings"),
    sweep.findings.length ? sweep.findings.slice(0, most).map(findingCard) : nothingFound(),
    sweep.findings.length && comparesNothing && el("p", { class: "note" }, NOTHING_COMPARED),
    hidden > 0 && el("button", { onclick: () => change({ findings: "all" }) }, `Show ${counted(hidden, "more finding")}`));
}

function drawRemarks() {
  const most = view.notes === "all" ? Infinity : FIRST_REMARKS;
  const hidden = sweep.remarks.length - most;
  const items = sweep.remarks.slice(0, most).map(([text, count]) => el("li", {}, isOneRun ? text : `${text} (${counted(count, "cell")})`));
  const more = hidden > 0 && el("button", { onclick: () => change({ notes: "all" }) }, `Show ${counted(hidden, "more note")}`);
  fill(byId("remarks"), items.length && el("ul", { class: "card" }, items, more && el("li", {}, more)));
}
