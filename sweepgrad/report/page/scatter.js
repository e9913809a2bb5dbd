// One marker for each cell: its gradient error against its limit, and its speed against its memory.

const MOST_MARKERS = 1500;
const MARKER_LOOKS = {
  ...STATES,
  fault: { word: "⚠ faulty setting", colour: "#8f5200", marker: "hourglass" },
  reference: { word: "reference", colour: "#1b2430", marker: "star" },
};

remember("errors_zoom", ZOOM);
remember("costs_zoom", ZOOM);

// Chosen cells are plotted whatever the filter and the sampling leave out.
function plottable(has) {
  const all = view.shown.filter(has);
  const some = sample(all, MOST_MARKERS);
  const note = some.length < all.length ? ` Showing ${figure(some.length)} of ${counted(all.length, "cell")}.` : "";
  return [[...new Set([...some, ...sample([...view.chosen].filter(has), MOST_MARKERS)])], note];
}

function markerTraces(some, x, y, hover, hollow = () => false) {
  const groups = groupBy(some, (cell) => (cell.faults.length ? "fault" : cell.isReference && cell.state === "equivalent" ? "reference" : cell.state));
  return Object.entries(MARKER_LOOKS).filter(([state]) => groups.has(state)).map(([state, look]) => {
    const group = groups.get(state);
    return {
      type: "scatter", mode: "markers", name: look.word, meta: group.map((cell) => cell.id),
      x: group.map(x), y: group.map(y), hoverinfo: "text", hovertext: group.map((cell) => hoverText(cell, ...hover(cell))),
      marker: {
        color: look.colour,
        symbol: group.map((cell) => look.marker + (hollow(cell) ? "-open" : "")),
        size: group.map((cell) => (view.chosen.has(cell) ? 13 : state === "reference" ? 11 : 8)),
        opacity: group.map((cell) => (!view.chosen.size ? 0.8 : view.chosen.has(cell) ? 1 : 0.18)),
        line: { color: "#1b2430", width: group.map((cell) => (view.chosen.has(cell) ? 2 : hollow(cell) ? 1.3 : 0)) },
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
  const tolerances = some.map((cell) => cell.tolerance);
  const x = decades("limit", tolerances);
  const y = decades("error", [...some.map((cell) => cell.grad_error), ...tolerances]);
  const [from, to] = x.axis.range.map((power) => 10 ** power);
  const traces = markerTraces(some, (cell) => x.place(cell.tolerance), (cell) => y.place(cell.grad_error),
    (cell) => [`error ${figure(cell.grad_error, 2)}, limit ${figure(cell.tolerance, 2)}`]);
  const shapes = [{ type: "line", x0: from, y0: from, x1: to, y1: to, layer: "below", line: { color: "#8993a1", width: 1, dash: "dash" } }];
  plot(byId("errors"), "errors_zoom", traces, { xaxis: x.axis, yaxis: y.axis, shapes }, "No gradient error was measured for these cells.");
  const missing = view.shown.filter((cell) => !measured(cell)).length;
  fill(byId("errors-note"),
    sweep.columns.find(({ name }) => name === "grad_error").legend,
    " A cell above the dashed line differs. One below it can still differ, as in its batch or its metrics.",
    missing && ` Left out: ${counted(missing, "cell")} whose error was not measured, or not finite.`, sampled);
}

function drawCosts() {
  const [some, sampled] = plottable((cell) => cell.samples_per_second != null && cell.peak_memory_bytes != null);
  const [unit, scale] = byteUnit(Math.max(...some.map((cell) => cell.peak_memory_bytes)));
  const traces = markerTraces(some, (cell) => cell.peak_memory_bytes / scale, (cell) => cell.samples_per_second,
    (cell) => [`${figure(cell.samples_per_second, 3)} samples/s, ${memory(cell.peak_memory_bytes)}`, cell.caveat && `not representative: ${cell.caveat}`],
    (cell) => cell.caveat);
  plot(byId("costs"), "costs_zoom", traces, {
    xaxis: plotAxis(`peak memory of one rank (${unit})`),
    yaxis: plotAxis("samples per second", { rangemode: "tozero", exponentformat: "SI" }),
  }, "No speed and memory were measured for these cells.");
  fill(byId("costs-note"), sweep.fastest, some.some((cell) => cell.caveat) && " A hollow marker's timing is not representative.", sampled);
}
