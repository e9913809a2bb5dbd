// The page of `tune`: every layout that was tried, where an update's time goes, and the command of the best.

// By outcome. `state` gives its colours. Only a layout that may be used is green.
const LAYOUT_LOOKS = {
  best: { sign: "★", state: "equivalent", marker: "star" },
  tied: { sign: "✓", state: "equivalent", marker: "circle" },
  slower: { sign: "↓", state: "unreferenced", marker: "triangle-down" },
  for_comparison: { sign: "○", state: "skipped", marker: "pentagon" },
  not_verified: { sign: "~", state: "skipped", marker: "circle-open" },
  too_large: { sign: "▲", state: "recipe", marker: "triangle-up" },
  rejected: { sign: "✕", state: "bug", marker: "x" },
  passed_over: { sign: "–", state: "skipped", marker: "cross" },
  failed: { sign: "!", state: "failed", marker: "square" },
  skipped: { sign: "–", state: "skipped", marker: "cross" },
};
const layouts = sweep.tuning?.layouts ?? [];
const layoutOf = (cell) => layouts.find((layout) => layout.cell === cell.id);
const outcomeWords = (outcome) => outcome.replace("_", " ");

function layoutBadge({ outcome }) {
  const { sign, state } = LAYOUT_LOOKS[outcome];
  return el("span", { class: `badge ${state}` }, `${sign} ${outcomeWords(outcome)}`);
}

function timeBar(times) {
  const colour = (place) => `background: ${COLOURS[place]}`;
  return [
    el("div", { class: "shares", role: "img", "aria-label": times.map(([, , text]) => text).join(", ") },
      times.map(([, share, text], place) => el("span", { title: text, style: `width: ${100 * share}%; ${colour(place)}` }))),
    el("div", { class: "keys" }, times.map(([, , text], place) => el("span", {}, el("span", { class: "swatch", style: colour(place) }), text))),
  ];
}

function drawLayouts() {
  const { columns, note, times, command } = sweep.tuning;
  const aligned = (column) => ({ class: column.right ? "right" : null });
  const head = el("tr", {}, columns.map((column) => el("th", aligned(column), column.title)), el("th", {}, "outcome"), el("th"));
  const row = (layout) => el("tr", { class: layout.outcome === "best" ? "best" : null },
    columns.map((column, place) => el("td", aligned(column), layout.texts[place])),
    el("td", {}, layoutBadge(layout)),
    el("td", { class: "reason" }, layout.reason && shortened(layout.reason, 400)));
  const ofTheBest = facts([["Time of an update", times.length && timeBar(times)], ["Run it", command && commandBox(command)]]);
  if (ofTheBest.children.length) byId("answer").querySelector(".card").append(ofTheBest);
  fill(byId("layouts"),
    el("div", { class: "heading" }, el("h2", {}, "Layouts that were tried"), el("p", {}, "The fastest first. Only the leaders are run in full and verified.")),
    el("div", { class: "card" }, el("table", { class: "plain" }, el("thead", {}, head), el("tbody", {}, layouts.map(row)))),
    el("p", { class: "note" }, note));
}

function drawLayoutCosts() {
  const timed = layouts.filter((layout) => layout.speed != null && layout.memory != null);
  const limit = sweep.tuning.memory_limit;
  const [unit, scale] = byteUnit(Math.max(...timed.map((layout) => layout.memory)));
  const traces = [...groupBy(timed, (layout) => layout.outcome)].map(([outcome, some]) => ({
    type: "scatter", mode: "markers", name: outcomeWords(outcome), meta: [], hoverinfo: "text",
    x: some.map((layout) => layout.memory / scale), y: some.map((layout) => layout.speed),
    hovertext: some.map((layout) => `${plotText(layout.label)}<br>${figure(layout.speed, 3)} samples/s, ${memory(layout.memory)}`),
    marker: { color: STATES[LAYOUT_LOOKS[outcome].state].colour, symbol: LAYOUT_LOOKS[outcome].marker, size: outcome === "best" ? 15 : 9 },
  }));
  const isInSight = limit && timed.some((layout) => 2 * layout.memory > limit); // A limit far above them all would squeeze the markers.
  const line = { type: "line", x0: limit / scale, x1: limit / scale, yref: "paper", y0: 0, y1: 1, line: GUIDE_LINE };
  plot(byId("costs"), "costs", traces, { ...costAxes(unit), shapes: isInSight ? [line] : [] }, "No speed and memory were measured.");
  fill(byId("costs-note"), isInSight && `The dashed line is the memory limit of ${memory(limit)}.`);
}
