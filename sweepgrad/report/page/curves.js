// Two panels of overlaid curves: the chosen cells, or else all that pass the filter, with their references.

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

const panels = [];

// Against steps, a larger batch looks better than it is.
remember("x", oneOf(["steps", "seen"], outcomes.includes("effective_batch") ? "seen" : "steps"));
remember("seeds", oneOf(["mean", "each"]));
remember("smoothing", {
  read: (text) => (/^\d+$/.test(text) ? Math.min(MOST_SMOOTHING, Number(text)) : 0),
  write: (amount) => (amount ? String(amount) : ""),
});

function curveName(name) {
  if (name.startsWith("eval/")) return metricName(name.slice("eval/".length));
  return CURVE_NAMES.get(name) ?? name.replace(/^loss\//, "training loss: ");
}

const wantedCurves = () => (view.chosen.size ? [...view.chosen] : view.shown).filter(hasHistory);

function drawPanel({ side, element, note }) {
  const [curve, scale] = [view[side], view[`${side}_scale`]];
  const { minus } = SCALES.get(scale);
  const { lines, leftOut } = linesOf(wantedCurves(), minus);
  const traces = lines.flatMap((line) => lineTraces(line, curve, minus, lines.length <= MOST_NAMED));
  traces.sort((a, b) => Boolean(a.isMain) - Boolean(b.isMain)); // No band may cover a line.
  for (const named of groupBy(traces.filter((trace) => trace.isMain), (trace) => trace.name).values()) {
    named.reduce((thinnest, trace) => (trace.line.width < thinnest.line.width ? trace : thinnest)).showlegend = true;
  }
  const range = rangeWithoutDiverged(traces.filter((trace) => !isHidden(side, trace)), scale === "log");
  const title = curveName(curve ?? "") + (minus ? ` − ${minus}` : "") + (view.smoothing ? ", smoothed" : "");
  plot(element, side, traces, {
    xaxis: plotAxis(byId("axis").selectedOptions[0].text, { exponentformat: "SI" }),
    yaxis: plotAxis(title, { type: scale === "log" ? "log" : "linear", ...(range ? { range } : { autorange: true }) }),
  }, minus ? `These cells share no point of this curve with a ${minus}.` : "These cells have logged no such curve.");

  const narrow = [...new Set(lines.flatMap((line) => (line.isWide ? [] : line.cells)))];
  const missing = minus && traces.length ? narrow.filter((cell) => cell.asked && !curvePoints(cell, curve, minus).length) : [];
  fill(note, [
    traces.some((trace) => trace.fill) && "A band is one standard deviation over seeds.",
    range && "Runs that diverged do not set the axis, and may leave the plot.",
    traces.some((trace) => trace.isDots) && `Dots are not joined where a run and its ${minus} logged this at different points: the difference between them is unknown.`,
    leftOut && `The ${leftOut} references are too many to tell apart, and are not drawn as such. Choose fewer cells, or take "minus the reference".`,
    missing.length && `Left out: ${countOf(missing)} with no ${minus}, or no point in common with it.`,
  ].filter(Boolean).join(" "));
}

function drawCurvesNote() {
  const wanted = wantedCurves();
  const drawn = drawnOf(wanted);
  const which = view.chosen.size ? "The chosen cells." : "Choose cells to overlay just those.";
  fill(byId("curves-note"),
    !isOneRun && (drawn.length < wanted.length ? `Some of each outcome: ${countOf(drawn)}, of ${countOf(wanted)}. Filter or choose to see others. ` : `${which} `),
    "Drag to zoom, and double-click to undo it. Click the legend to hide a curve.");
  byId("seeds-mode").disabled = view.seeds === "mean" && !isAveraged(wanted);
  byId("seeds-mode").value = isAveraged(wanted) ? "mean" : "each";
}

function startCurves() {
  const logged = new Set([...histories.values()].flatMap((history) => Object.keys(history.series)));
  const under = (prefix) => [...logged].filter((name) => name.startsWith(prefix));
  const names = [...new Set(["loss", ...under("loss/"), ...under("eval/"), ...CURVE_NAMES.keys(), ...logged])].filter((name) => logged.has(name));
  const ofMetric = (name) => [`eval/${name}`, name];
  const scores = [
    ...(sweep.best ? ofMetric(sweep.best.metric) : []),
    ...under("eval/").filter((name) => !/^eval\/loss($|\/)/.test(name)),
    ...sweep.metrics.flatMap(ofMetric),
    "eval/loss",
    "grad_norm",
  ].filter((name) => logged.has(name) && name !== names[0]);
  for (const [side, first] of [["left", names[0]], ["right", scores[0] ?? names[1] ?? names[0]]]) {
    remember(side, oneOf(names, first));
    remember(`${side}_scale`, oneOf([...SCALES.keys()]));
    const followed = [...rememberPlot(side, [...SELECTION, "seeds"], ["x", side, `${side}_scale`]), "smoothing"];
    const curve = el("select", { "aria-label": "Metric" }, names.map((name) => el("option", { value: name }, curveName(name))));
    const scale = el("select", { "aria-label": "Scale" }, [...SCALES].map(([value, { text }]) => el("option", { value }, text)));
    const pickers = el("div", { class: "picker" }, picker(curve, side), picker(scale, `${side}_scale`));
    const panel = { side, followed, element: el("div", { class: "plot" }), note: el("p", { class: "note" }) };
    byId("curves").append(el("div", {}, names.length && pickers, panel.element, panel.note));
    panels.push(panel);
  }
  picker(byId("axis"), "x");
  picker(byId("seeds-mode"), "seeds").parentElement.hidden = !seedGroupOf.size;
  const slider = byId("smoothing");
  slider.max = MOST_SMOOTHING;
  slider.oninput = () => change({ smoothing: Number(slider.value) }, view.smoothing > 0); // One drag is one step of Back.
  follow(["smoothing"], () => (slider.value = view.smoothing));
  follow([...SELECTION, "seeds"], drawCurvesNote);
}
