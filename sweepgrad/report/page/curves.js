// Two panels of overlaid curves: the chosen cells, or else all that pass the filter, with their references.

const MOST_CURVES = 120;
const MOST_NAMED = 8; // Up to this many cells or settings get a line style each; more are styled by their outcome.
const COLOURS = ["#d0342c", "#2f6fd0", "#d98a00", "#8a3fb0", "#0e9aa7", "#c2428f", "#7a5c2e", "#6b8e23", "#3d4a5c"];
const DASHES = ["7px,3px", "2px,3px", "10px,3px,2px,3px", "4px,4px", "14px,4px", "7px,3px,2px,3px,2px,3px", "1px,5px"];
const BACKDROPS = {
  reference: { name: "reference", line: { color: "#1b2430", width: 7, dash: "solid" }, opacity: 0.22, rank: -2 },
  baseline: { name: "baseline", line: { color: "#00c2e0", width: 7, dash: "solid" }, opacity: 0.3, rank: -1 },
};
const CURVE_NAMES = new Map([
  ["loss", "training loss"],
  ["samples_per_second", "samples per second"],
  ["grad_norm", "gradient norm, before clipping"],
  ["grad_norm_clipped", "gradient norm, after clipping"],
  ["grad_error", "gradient error"],
  ["effective_batch", "effective batch"],
  ["loss_scale", "loss scale"],
  ["lr", "learning rate"],
  ["step_seconds", "seconds per update"],
]);
// `minus` is the cell that is taken away.
const SCALES = new Map([
  ["linear", { text: "linear scale" }],
  ["log", { text: "log scale" }],
  ["difference", { text: "minus the reference", minus: "reference" }],
  ["baseline", { text: "minus the baseline", minus: "baseline" }],
].filter(([, { minus }]) => !minus || cells.some((cell) => cell[minus] && cell[minus] !== cell.id)));

const histories = new Map(Object.entries(JSON.parse(byId("curves-data").textContent)));
const outcomes = [...new Set([...sweep.findings.map(({ title }) => title), ...cells.flatMap((cell) => cell.outcomes)])].filter(
  (outcome) => outcome !== "equivalent",
);
const groupLabels = new Map(sweep.seed_groups.flatMap((group) => group.cells.map((id) => [id, group.label])));
const settingOf = (cell) => groupLabels.get(cell.id) ?? cell.label;
const panels = [];

// Against steps, a larger batch looks better than it is.
remember("x", oneOf(["steps", "seen"], outcomes.includes("effective_batch") ? "seen" : "steps"));

function curveName(name) {
  if (name.startsWith("eval/")) return metricName(name.slice("eval/".length));
  return CURVE_NAMES.get(name) ?? name.replace(/^loss\//, "training loss: ");
}

const nthLine = (place, width = 1.6) => ({ color: COLOURS[place % COLOURS.length], width, dash: DASHES[place % DASHES.length] });

// For each of these cells, the lines that it is drawn with. If they are few, they are named once the reader has chosen
// them, or when their settings say more than their outcomes do.
function lineStyles(some) {
  const isSearch = sweep.best || new Set(some.map((cell) => cell.outcome)).size === 1;
  const byCell = (cell) => `${STATES[cell.state].sign} ${cell.label}`;
  for (const nameOf of isSearch ? [byCell, settingOf] : view.chosen.size ? [byCell] : []) {
    const names = [...new Set(some.map(nameOf))];
    if (names.length > MOST_NAMED) continue;
    return (cell) => {
      const rank = names.indexOf(nameOf(cell));
      const causes = cell.causes.length ? `: ${cell.outcome}` : "";
      return [{ name: nameOf(cell) + causes, line: nthLine(1 + rank), opacity: 1, rank }]; // The first is red, which would read as a verdict.
    };
  }
  // A cell with several causes has a line for each, the narrower on the wider.
  return (cell) => cell.outcomes.map((name, place) => {
    const rank = outcomes.indexOf(name);
    const line = rank < 0 ? { color: STATES.equivalent.colour, width: 1.2, dash: "solid" } : nthLine(rank, 1.6 + 1.4 * (cell.outcomes.length - 1 - place));
    return { name, line, opacity: some.length > 40 ? 0.65 : 1, rank: rank + 1 };
  });
}

// Pairs of a place on the x axis and a value. Differences come ready-made, since these curves are thinned and rounded.
function curvePoints(cell, curve, minus) {
  const isItself = minus && cell[minus] === cell.id;
  const own = histories.get(cell.id);
  const history = minus && !isItself ? (own.minus[minus]?.[view.x] ?? own.minus[minus]?.steps) : own;
  if (!history || !Object.hasOwn(history.series, curve)) return [];
  const [values, places] = history.series[curve];
  return places.map((place, n) => [history[view.x][place], isItself && values[n] != null ? 0 : values[n]]).filter(([x]) => x != null);
}

function curveTrace(cell, style, curve, minus) {
  const points = curvePoints(cell, curve, minus);
  if (!points.length) return [];
  const values = points.map(([, y]) => y);
  // A value between two gaps has no line to be seen by.
  const lonely = values.some((value, n) => value != null && values[n - 1] == null && values[n + 1] == null);
  const marked = lonely || (curve.startsWith("eval/") && values.length <= 40);
  return {
    type: "scatter", mode: marked ? "lines+markers" : "lines", marker: { size: Math.max(4, style.line.width) },
    x: points.map(([x]) => x), y: values,
    name: style.name, legendrank: 10 + style.rank, showlegend: false, line: style.line, opacity: style.opacity, meta: [cell.id],
    hovertemplate: hoverText(cell) + "<br><b>%{y:.6~g}</b> at %{x:,}<extra></extra>",
  };
}

// The wide lines that the others are held against. In a search they are cells like any other, and so get names and colours.
function backdrops(drawn, roles) {
  const roleOf = new Map();
  for (const role of roles) {
    const others = drawn.filter((cell) => cell[role] !== cell.id || !cell.asked).map((cell) => cellById.get(cell[role]));
    for (const other of others.filter(hasHistory)) roleOf.set(other, role);
  }
  const names = [...new Set([...roleOf.keys()].map(settingOf))];
  return new Map([...roleOf].map(([cell, role]) => {
    const style = BACKDROPS[role];
    if (!cell.asked || names.length < 2 || names.length > MOST_NAMED) return [cell, [style]];
    const color = role === "baseline" ? style.line.color : COLOURS[1 + names.indexOf(settingOf(cell))];
    return [cell, [{ ...style, name: `${settingOf(cell)} (${role})`, line: { ...style.line, color } }]];
  }));
}

function drawPanel({ side, element, note }, drawn) {
  const [curve, scale] = [view[side], view[`${side}_scale`]];
  const { minus } = SCALES.get(scale);
  const wide = backdrops(drawn, minus ? [minus] : ["reference", "baseline"]);
  const narrow = drawn.filter((cell) => !wide.has(cell));
  const stylesOf = lineStyles(narrow);
  const styled = [...wide, ...narrow.map((cell) => [cell, stylesOf(cell)])];
  const traces = styled.flatMap(([cell, styles]) => styles.flatMap((style) => curveTrace(cell, style, curve, minus)));
  for (const named of groupBy(traces, (trace) => trace.name).values()) {
    named.reduce((thinnest, trace) => (trace.line.width < thinnest.line.width ? trace : thinnest)).showlegend = true;
  }
  plot(element, `${side}_zoom`, traces, {
    xaxis: plotAxis(byId("axis").selectedOptions[0].text, { exponentformat: "SI" }),
    yaxis: plotAxis(curveName(curve ?? "") + (minus ? ` − ${minus}` : ""), { type: scale === "log" ? "log" : "linear" }),
  }, minus ? `These cells share no point of this curve with a ${minus}.` : "These cells have logged no such curve.");
  const missing = minus ? narrow.filter((cell) => cell.asked && !curvePoints(cell, curve, minus).length).length : 0;
  fill(note, missing && traces.length && `Left out: ${counted(missing, "cell")} with no ${minus}, or no point in common with it.`);
}

const hasHistory = (cell) => cell && histories.get(cell.id)?.steps.length;

function drawCurves(panel) {
  const wanted = (view.chosen.size ? [...view.chosen] : view.shown).filter(hasHistory);
  const drawn = sample(wanted, MOST_CURVES);
  drawPanel(panel, drawn);
  fill(byId("curves-note"), drawn.length < wanted.length
    ? `${drawn.length} of ${counted(wanted.length, "cell")}, some of each outcome. Filter or choose to see others.`
    : view.chosen.size ? "The chosen cells." : "Choose cells to overlay just those.",
  " Drag to zoom, and double-click to undo it.");
}

// A select that shows a part of the view. A zoom makes no sense for another curve or axis, so a change ends it.
function picker(select, name, zooms) {
  select.onchange = () => change({ [name]: select.value, ...Object.fromEntries(zooms.map((zoom) => [zoom, NO_ZOOM])) });
  follow([name], () => (select.value = view[name]));
  return select;
}

function startCurves() {
  const logged = new Set([...histories.values()].flatMap((history) => Object.keys(history.series)));
  const under = (prefix) => [...logged].filter((name) => name.startsWith(prefix));
  const names = [...new Set(["loss", ...under("loss/"), ...under("eval/"), ...CURVE_NAMES.keys(), ...logged])].filter((name) => logged.has(name));
  const scores = [`eval/${sweep.best?.metric}`, ...under("eval/").filter((name) => !/^eval\/loss($|\/)/.test(name)), "eval/loss", "grad_norm"];
  for (const [side, first] of [["left", names[0]], ["right", scores.find((name) => logged.has(name)) ?? names[1] ?? names[0]]]) {
    remember(side, oneOf(names, first));
    remember(`${side}_scale`, oneOf([...SCALES.keys()]));
    remember(`${side}_zoom`, ZOOM);
    const curve = el("select", { "aria-label": "Metric" }, names.map((name) => el("option", { value: name }, curveName(name))));
    const scale = el("select", { "aria-label": "Scale" }, [...SCALES].map(([value, { text }]) => el("option", { value }, text)));
    const pickers = el("div", { class: "picker" }, picker(curve, side, [`${side}_zoom`]), picker(scale, `${side}_scale`, [`${side}_zoom`]));
    const panel = { side, element: el("div", { class: "plot" }), note: el("p", { class: "note" }) };
    byId("curves").append(el("div", {}, names.length && pickers, panel.element, panel.note));
    panels.push(panel);
  }
  picker(byId("axis"), "x", ["left_zoom", "right_zoom"]);
}
