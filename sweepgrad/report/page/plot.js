// The only calls to Plotly, and the look that all plots share.

const PLOT_HEIGHT = 300; // without its legend
const LEGEND = { character: 6.8, sample: 50, line: 20 }; // pixels, roughly
const DOUBLE_CLICK_MS = 500;
// Each shows on light and on dark. None is red or green, which would read as a verdict.
const COLOURS = ["#3b7ddd", "#e08a00", "#a35bd0", "#14a3b0", "#8fa31e", "#e8609a", "#a67c45", "#7c8aa0"];
const GUIDE_LINE = { color: "#8993a1", width: 1, dash: "dash" };

// Plotly reads tags and entities in every label and hover, and %{...} in a template.
const plotText = (text) => text.replace(/[&<>%]/g, (character) => `&#${character.charCodeAt(0)};`);

// The ranges of the x and the y axis, each null unless the reader has set it.
const ZOOM = {
  read(text) {
    const ends = text.split(",").map((end) => (isNumber(end) ? Number(end) : NaN));
    return [0, 2].map((at) => (ends.length === 4 && ends[at] < ends[at + 1] ? ends.slice(at, at + 2) : null));
  },
  write: (ranges) => (ranges.some(Boolean) ? ranges.flatMap((range) => range ?? ["", ""]).join() : ""),
};
const NO_ZOOM = ZOOM.read("");

// The names in a legend whose traces the reader has hidden.
const HIDDEN = {
  read: (text) => new Set(text.split("\n").filter(Boolean)),
  write: (names) => [...names].join("\n"),
};

// A zoom, and what is hidden, make no sense for other data. They last until one of these parts of the view changes.
function rememberPlot(name, cellParts, axisParts = []) {
  remember(`${name}_zoom`, { ...ZOOM, until: [...cellParts, ...axisParts] });
  remember(`${name}_hidden`, { ...HIDDEN, until: cellParts });
  return [...cellParts, ...axisParts, `${name}_zoom`, `${name}_hidden`, "theme"];
}

const legendKey = (trace) => trace.name.replace(/\n/g, " ");
const isHidden = (name, trace) => view[`${name}_hidden`].has(legendKey(trace));

function hoverText(cell, ...more) {
  const settings = cell.asked ? cell.brief.map((value, key) => `${sweep.keys[key].name}=${value}`) : [shortened(cell.label, 80)];
  const heading = plotText(`${STATES[cell.look].sign} ${outcomeText(cell)}`);
  const faults = cell.faults.map(({ setting }) => `⚠ ${setting} is a fault`);
  return [`<b>${heading}</b>`, ...[...settings, ...faults, ...more].filter(Boolean).map(plotText)].join("<br>");
}

function plotAxis(title, more = {}) {
  return {
    title: { text: plotText(shortened(title, 44)), standoff: 8, font: { size: 11 } },
    gridcolor: themeColour("grid"), linecolor: themeColour("line"), zeroline: false, automargin: true, exponentformat: "e", ...more,
  };
}

function zoomed(axis, range) {
  const possible = range?.every((end) => Math.abs(end) < (axis.type === "log" ? 300 : 1e300));
  return { ...axis, ...(possible && { range: [...range], autorange: false }), uirevision: `${axis.title.text} ${axis.type} ${axis.range} ${range}` };
}

// The legend is Plotly's own, so that a saved picture has it. Long names are broken into lines, and the plot grows to hold them.
function withLegend(traces, width) {
  const room = Math.max(16, Math.floor((width - 2 * LEGEND.sample) / LEGEND.character));
  const lines = (name) => shortened(name, 4 * room).match(new RegExp(`\\S.{0,${room - 1}}(?=\\s|$)|\\S.{0,${room - 1}}`, "g")) ?? [];
  const entries = traces.filter((trace) => trace.showlegend !== false).map((trace) => lines(trace.name));
  const widest = Math.max(...entries.flat().map((line) => line.length));
  const abreast = Math.max(1, Math.floor((width - LEGEND.sample) / (widest * LEGEND.character + LEGEND.sample)));
  const height = PLOT_HEIGHT + LEGEND.line * Math.ceil(entries.flat().length / abreast);
  return [traces.map((trace) => ({ ...trace, name: lines(trace.name).map(plotText).join("<br>") })), height];
}

// A click chooses the cell in a point's `customdata`, or else those in its trace's `meta`.
// `name` is the one that `rememberPlot` was given.
function plot(element, name, traces, { xaxis, yaxis, ...layout }, whenEmpty) {
  const zoom = `${name}_zoom`;
  if (!window.Plotly || !traces.length) {
    window.Plotly?.purge(element);
    element.className = "plot empty";
    element.style.height = "";
    fill(element, window.Plotly ? whenEmpty : "No plots: plotly was not installed where this report was written.");
    return;
  }
  if (element.classList.contains("empty")) fill(element).classList.remove("empty");
  const fresh = !element.data;
  const shown = traces.map((trace) => ({ ...trace, legendgroup: legendKey(trace), visible: isHidden(name, trace) ? "legendonly" : true }));
  const [named, height] = withLegend(shown, element.clientWidth);
  const unzoom = { name: "unzoom", title: "Undo the zoom", icon: Plotly.Icons.home, click: () => change({ [zoom]: NO_ZOOM }) };
  element.style.height = `${height}px`;
  Plotly.react(element, named, {
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: themeColour("soft") },
    paper_bgcolor: themeColour("card"),
    plot_bgcolor: themeColour("card"),
    modebar: { bgcolor: themeColour("card"), color: themeColour("line"), activecolor: themeColour("soft") },
    margin: { l: 52, r: 10, t: 24, b: 40 },
    height,
    hovermode: "closest",
    hoverlabel: { bgcolor: themeColour("card"), bordercolor: themeColour("line"), font: { color: themeColour("ink"), size: 11 }, align: "left" },
    showlegend: true,
    legend: { orientation: "h", x: 0, yref: "container", y: 0, yanchor: "bottom", maxheight: height - PLOT_HEIGHT / 2, tracegroupgap: 0, traceorder: "normal" },
    xaxis: zoomed(xaxis, view[zoom][0]),
    yaxis: zoomed(yaxis, view[zoom][1]),
    uirevision: true, // The choice between zooming and panning outlives a redraw.
    ...layout,
  }, {
    responsive: true, displaylogo: false, doubleClick: false, doubleClickDelay: DOUBLE_CLICK_MS,
    modeBarButtons: [["zoom2d", "pan2d", unzoom, "toImage"]], toImageButtonOptions: { filename: "sweepgrad", scale: 2 },
  });
  if (fresh) listenTo(element, name, unzoom.click);
}

function listenTo(element, name, unzoom) {
  const [zoom, hidden] = [`${name}_zoom`, `${name}_hidden`];
  // Plotly reports both halves of a double click as clicks, so a click counts only once no second one has followed.
  let [pressedAt, second, waiting] = [-Infinity, false, null];
  element.onpointerdown = ({ timeStamp }) => {
    second = timeStamp - pressedAt < DOUBLE_CLICK_MS;
    pressedAt = timeStamp;
    if (second) clearTimeout(waiting);
  };
  element.on("plotly_click", ({ points: [point] }) => {
    const some = cellsOf(point.customdata ? [point.customdata] : point.data.meta);
    if (!second && some.length) waiting = setTimeout(() => toggleChoice(some), DOUBLE_CLICK_MS);
  });
  // Plotly must not hide a trace itself, or the address would not know of it.
  element.on("plotly_legendclick", ({ curveNumber }) => {
    change({ [hidden]: toggled(view[hidden], [element.data[curveNumber].legendgroup]) });
    return false;
  });
  element.on("plotly_legenddoubleclick", () => false);
  element.on("plotly_doubleclick", unzoom);
  element.on("plotly_relayout", (edits) => {
    const moved = (axis) => Object.keys(edits).some((edit) => edit.startsWith(`${axis}.range`));
    const ranges = ["xaxis", "yaxis"].map((axis, at) => (moved(axis) ? [...element.layout[axis].range] : view[zoom][at]));
    if (moved("xaxis") || moved("yaxis")) change({ [zoom]: ranges });
  });
}
