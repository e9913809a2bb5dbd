// Two panels of overlaid curves: the chosen cells, or else all that pass the filter, with their references.

const MOST_CURVES = 120;
const MOST_NAMED = 7; // Up to this many chosen cells get a line style each; more are styled by their outcome.
const COLOURS = ["#d0342c", "#2f6fd0", "#d98a00", "#8a3fb0", "#0e9aa7", "#c2428f", "#7a5c2e", "#6b8e23"];
const DASHES = ["7px,3px", "2px,3px", "10px,3px,2px,3px", "4px,4px", "14px,4px", "7px,3px,2px,3px,2px,3px", "1px,5px"];
const REFERENCE_LINE = { color: "#1b2430", width: 7, dash: "solid" };
const METRIC_NAMES = new Map([
  ["loss", "training loss"],
  ["grad_norm", "gradient norm, before clipping"],
  ["grad_norm_clipped", "gradient norm, after clipping"],
  ["effective_batch", "effective batch"],
  ["loss_scale", "loss scale"],
  ["lr", "learning rate"],
  ["step_seconds", "seconds per update"],
]);

const histories = JSON.parse(byId("curves-data").textContent);
const outcomes = [...new Set([...sweep.findings.map(({ title }) => title), ...cells.map((cell) => cell.outcome)])].filter(
  (outcome) => outcome !== "equivalent",
);
const panels = [];

const nthLine = (place) => ({ color: COLOURS[place % COLOURS.length], width: 1.6, dash: DASHES[place % DASHES.length] });

function curveStyle(cell, drawn) {
  if (cell.isReference) return { name: "reference", line: REFERENCE_LINE, opacity: 0.22 };
  if (view.chosen.size && drawn.length <= MOST_NAMED) {
    const line = nthLine(1 + drawn.indexOf(cell)); // The first is red, which would read as a verdict.
    return { name: `${STATES[cell.state].sign} ${cell.label}`, line, opacity: 1 };
  }
  const plain = { color: STATES.equivalent.colour, width: 1.2, dash: "solid" };
  const line = cell.state === "equivalent" ? plain : nthLine(outcomes.indexOf(cell.outcome));
  return { name: cell.outcome, line, opacity: drawn.length > 40 ? 0.65 : 1 };
}

// Pairs of a place on the chosen axis and a value.
function curvePoints(id, metric) {
  const history = histories[id];
  if (!history || !Object.hasOwn(history.series, metric)) return [];
  const [values, places] = history.series[metric];
  const along = history[byId("axis").value];
  return places.map((place, n) => [along[place], values[n]]).filter(([x]) => x != null);
}

// Only where both curves kept a point: between the points of a thinned curve, a difference would be made up.
function minusReference(cell, metric) {
  const trusted = new Map(curvePoints(cell.reference, metric));
  const shared = curvePoints(cell.id, metric).filter(([x]) => trusted.has(x));
  return shared.map(([x, y]) => [x, y == null || trusted.get(x) == null ? null : y - trusted.get(x)]);
}

function curveTrace(cell, style, metric, scale) {
  const points = scale === "difference" ? minusReference(cell, metric) : curvePoints(cell.id, metric);
  if (!points.length) return [];
  const values = points.map(([, y]) => y);
  // A value between two gaps has no line to be seen by.
  const lonely = values.some((value, n) => value != null && values[n - 1] == null && values[n + 1] == null);
  const marked = lonely || (metric.startsWith("eval/") && values.length <= 40);
  return {
    type: "scatter", mode: marked ? "lines+markers" : "lines", marker: { size: cell.isReference ? 7 : 4 },
    x: points.map(([x]) => x), y: values,
    line: style.line, opacity: style.opacity, meta: [cell.id],
    hovertemplate: hoverText(cell) + "<br><b>%{y:.6~g}</b> at %{x:,}<extra></extra>",
  };
}

function legendEntry({ name, line, opacity }) {
  const shape = (tag, attributes) => {
    const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [attribute, value] of Object.entries(attributes)) element.setAttribute(attribute, value);
    return element;
  };
  const dash = line.dash === "solid" ? "none" : line.dash;
  const stroke = shape("path", { d: "M0 4H32", stroke: line.color, "stroke-width": Math.max(2, line.width), "stroke-dasharray": dash, opacity });
  return el("span", {}, fill(shape("svg", { width: 32, height: 8 }), stroke), name);
}

function drawCurves() {
  const hasHistory = (cell) => cell && histories[cell.id]?.steps.length;
  const wanted = (view.chosen.size ? [...view.chosen] : view.shown).filter(hasHistory);
  const drawn = sample(wanted, MOST_CURVES);
  const references = [...new Set(drawn.map((cell) => cellById.get(cell.reference)))].filter(hasHistory);
  const others = drawn.filter((cell) => !cell.isReference);
  const styled = [...references, ...others].map((cell) => [cell, curveStyle(cell, others)]);

  for (const { metric, scale, element } of panels) {
    const traces = styled.flatMap(([cell, style]) => curveTrace(cell, style, metric.value, scale.value));
    const title = (METRIC_NAMES.get(metric.value) ?? metric.value) + (scale.value === "difference" ? " − reference" : "");
    plot(element, traces, {
      xaxis: plotAxis(byId("axis").selectedOptions[0].text, { exponentformat: "SI" }),
      yaxis: plotAxis(title, { type: scale.value === "log" ? "log" : "linear" }),
      uirevision: [metric.value, scale.value, byId("axis").value].join(), // A zoom outlives a change of choice.
    }, "These cells have logged no such curve.");
  }
  fill(byId("curves-legend"), [...new Map(styled.map(([, style]) => [style.name, style])).values()].map(legendEntry));
  const which = drawn.length < wanted.length
    ? `${drawn.length} of ${counted(wanted.length, "cell")}, some of each outcome. Filter or choose to see others.`
    : view.chosen.size ? "The chosen cells." : "Choose cells to overlay just those.";
  fill(byId("curves-note"), `${which} ${references.length ? "A wide grey line is a reference." : ""}`);
}

function startCurves() {
  const logged = new Set(Object.values(histories).flatMap((history) => Object.keys(history.series)));
  const evaluated = [...logged].filter((name) => name.startsWith("eval/"));
  const names = [...new Set(["loss", ...evaluated, ...METRIC_NAMES.keys(), ...logged])].filter((name) => logged.has(name));
  for (const first of [names[0], evaluated.find((name) => name !== "eval/loss") ?? names[1] ?? names[0]]) {
    const options = names.map((name) => el("option", { value: name }, METRIC_NAMES.get(name) ?? name));
    const metric = el("select", { "aria-label": "Metric", onchange: drawCurves }, options);
    const scale = el("select", { "aria-label": "Scale", onchange: drawCurves },
      el("option", { value: "linear" }, "linear scale"),
      el("option", { value: "log" }, "log scale"),
      cells.some((cell) => cell.reference) && el("option", { value: "difference" }, "minus the reference"));
    const element = el("div", { class: "plot" });
    metric.value = first;
    byId("curves").append(el("div", {}, names.length && el("div", { class: "picker" }, metric, scale), element));
    panels.push({ metric, scale, element });
  }
  // Against steps, a larger batch looks better than it is.
  if (outcomes.includes("effective_batch")) byId("axis").value = "seen";
  byId("axis").onchange = drawCurves;
}
