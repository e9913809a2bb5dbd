// The top of the page: what was found, and how to fix it.

const FIRST_FINDINGS = 10;
const FIRST_REMARKS = 6;

function sourceLines(lines) {
  return lines && lines.split("\n").map((line) => el("div", {}, el("code", {}, line)));
}

function findingCard(finding, place) {
  const state = finding.kind ?? finding.verdict;
  const onclick = () => {
    chooseOnly(cells.filter((cell) => cell.findings.includes(place + 1)));
    byId("curves").scrollIntoView({ block: "center" });
  };
  const evidence = finding.verdict === "failed" ? el("code", {}, finding.evidence) : finding.evidence;
  return el("article", { class: `card finding ${state}` },
    el("div", { class: "title" },
      el("span", { class: "number" }, String(place + 1)),
      el("h3", {}, finding.title),
      finding.kind && badge(state, state),
      el("button", { onclick }, `Choose ${counted(finding.cells, "cell")}`)),
    facts([
      ["Where", el("code", {}, finding.where)],
      [finding.kind ? "Evidence" : "Why", [evidence, finding.cells > 1 && el("small", {}, `from ${shortened(finding.example, 160)}`)]],
      ["Effect", finding.effect],
      ["Fix", finding.fix && el("b", {}, finding.fix)],
      ["Line", sourceLines(finding.lines)],
      ["Log", finding.log && [el("code", {}, finding.log), folded("Traceback", finding.traceback)]],
    ]));
}

function nothingFound() {
  const waiting = cells.filter((cell) => cell.asked && !cell.verdict).length;
  const text = waiting
    ? `Nothing so far. ${counted(waiting, "cell")} still to be judged.`
    : "No difference was found: every cell is equivalent.";
  return el("p", { class: `card finding ${waiting ? "unfinished" : "equivalent"}` }, text);
}

function drawFindings(most = FIRST_FINDINGS) {
  const hidden = sweep.findings.length - most;
  fill(byId("findings"),
    sweep.findings.length ? sweep.findings.slice(0, most).map(findingCard) : nothingFound(),
    hidden > 0 && el("button", { onclick: () => drawFindings(Infinity) }, `Show ${counted(hidden, "more finding")}`));
}

function drawRemarks(most = FIRST_REMARKS) {
  const hidden = sweep.remarks.length - most;
  const items = sweep.remarks.slice(0, most).map(([text, count]) => el("li", {}, `${text} (${counted(count, "cell")})`));
  const more = hidden > 0 && el("button", { onclick: () => drawRemarks(Infinity) }, `Show ${counted(hidden, "more note")}`);
  fill(byId("remarks"), items.length && el("ul", { class: "card" }, items, more && el("li", {}, more)));
}
