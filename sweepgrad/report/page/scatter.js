// One marker for each cell: its gradient error against its limit, and its speed against its memory.

const MOST_MARKERS = 1500;
const MARKER_LOOKS = {
  ...STATES,
  fault: { word: "⚠ faulty setting", colour: "#a67c45", marker: "hourglass" },
  reference: { word: "reference", marker: "star" },
};

// A choice only marks cells here, so a zoom outlasts it.
const ERRORS_PARTS = [...rememberPlot("errors", FILTERS), "chosen"];
const COSTS_PARTS = [...rememberPlot("costs", FILTERS), "chosen"];

// Chosen cells are plotted whatever the filter and the sampling leave out.
function plottable(has) {
  const all = view.shown.filter(has);
  const some = sample(all, MOST_MARKERS);
  const note = some.length < all.length ? ` Showing ${countOf(some)}, of ${countOf(all)}.` : "";
  return [[...new Set([...some, ...sample([...view.chosen].filter(has), MOST_MARKERS)])], note];
}

function markerTraces(some, x, y, hover, hollow = () => false) {
  const groups = groupBy(some, (cell) => (cell.faults.length ? "fault" : cell.isReference && cell.look === "equivalent" ? "reference" : cell.look));
  return Object.entries(MARKER_LOOKS).filter(([state]) => groups.has(state)).map(([state, look]) => {
    const group = groups.get(state);
    return {
      type: "scatter", mode: "markers", name: look.word, meta: group.map((cell) => cell.id), customdata: group.map((cell) => cell.id),
      x: group.map(x), y: group.map(y), hoverinfo: "text", hovertext: group.map((cell) => hoverText(cell, ...hover(cell))),
      marker: {
        color: look.colour ?? themeColour("ink"),
        symbol: group.map((cell) => look.marker + (hollow(cell) ? "-open" : "")),
        size: group.map((cell) => (view.chosen.has(cell) ? 13 : state === "reference" ? 11 : 8)),
        opacity: group.map((cell) => (!view.chosen.size ? 0.8 : view.chosen.has(cell) ? 1 : 0.18)),
        line: { color: themeColour("ink"), width: group.map((cell) => (view.chosen.has(cell) ? 2 : hollow(cell) ? 1.3 : 0)) },
      },
    };
  });
}

// A log axis has no 0, so zeros get a tick of their own below the smallest decade.
function decades(title, values) {
  const powers = values.filter((value) => value > 0).map(Math.log10);
  const [low, high] = powers.length ? [Math.floor(Math.min(...powers)), Math.ceil(Math.max(...powers))] : [-7, -5];
  const stride = Math.ceil((high - low + 1) / 8);
  const ticks = [];
  for (let power = low; power <= high; power += stride) ticks.push([10 ** power, power ? `1e${power}` : "1"]);
  const zero = low - stride;
  if (values.includes(0)) ticks.unshift([10 ** zero, "0"]);
  const range = [(values.includes(0) ? zero : low) - 0.4 * stride, high + 0.4 * stride];
  const axis = plotAxis(title, { type: "log", range, tickvals: ticks.map(([at]) => at), ticktext: ticks.map(([, text]) => text) });
  return { axis, place: (value) => value || 10 ** zero };
}

function drawErrors() {
  const measured = (cell) => cell.grad_error != null && cell.tolerance != null;
  const [some, sampled] = plottable(measured);
  const sound = some.filter((cell) => !cell.divergence);
  const setting = sound.length ? sound : some; // those that set the axes
  const tolerances = setting.map((cell) => cell.tolerance);
  const x = decades("limit", tolerances);
  const y = decades("error", [...setting.map((cell) => cell.grad_error), ...tolerances]);
  const [from, to] = x.axis.range.map((power) => 10 ** power);
  const traces = markerTraces(some, (cell) => x.place(cell.tolerance), (cell) => y.place(cell.grad_error),
    (cell) => [`error ${figure(cell.grad_error, 2)}, limit ${figure(cell.tolerance, 2)}`]);
  const shapes = [{ type: "line", x0: from, y0: from, x1: to, y1: to, layer: "below", line: GUIDE_LINE }];
  plot(byId("errors"), "errors", traces, { xaxis: x.axis, yaxis: y.axis, shapes }, "No gradient error was measured for these cells.");
  const missing = view.shown.filter((cell) => !measured(cell));
  fill(byId("errors-note"),
    sweep.columns.find(({ name }) => name === "grad_error").legend,
    " A cell above the dashed line differs. One below it can still differ, as in its batch or its metrics.",
    setting.length < some.length && " Runs that diverged do not set the axes.",
    missing.length && ` Left out: ${countOf(missing)} whose error was not measured, or not finite.`, sampled);
}

// Both start at 0, or a few bytes would look like a difference.
function costAxes(unit) {
  return {
    xaxis: plotAxis(`peak memory of one rank (${unit})`, { rangemode: "tozero" }),
    yaxis: plotAxis("samples per second", { rangemode: "tozero", exponentformat: "SI" }),
  };
}

function drawCosts() {
  const [some, sampled] = plottable((cell) => cell.samples_per_second != null && cell.peak_memory_bytes != null);
  const [unit, scale] = byteUnit(Math.max(...some.map((cell) => cell.peak_memory_bytes)));
  const traces = markerTraces(some, (cell) => cell.peak_memory_bytes / scale, (cell) => cell.samples_per_second,
    (cell) => [`${figure(cell.samples_per_second, 3)} samples/s, ${memory(cell.peak_memory_bytes)}`, cell.caveat && `not representative: ${cell.caveat}`],
    (cell) => cell.caveat);
  plot(byId("costs"), "costs", traces, costAxes(unit), "No speed and memory were measured for these cells.");
  fill(byId("costs-note"), sweep.fastest, some.some((cell) => cell.caveat) && " A hollow marker's timing is not representative.", sampled);
}
