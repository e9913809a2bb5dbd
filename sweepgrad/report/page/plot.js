// The only calls to Plotly, and the look that all plots share.

// Plotly reads tags and entities in every label and hover, and %{...} in a template.
const plotText = (text) => text.replace(/[&<>%]/g, (character) => `&#${character.charCodeAt(0)};`);

function hoverText(cell, ...more) {
  const settings = cell.asked ? cell.brief.map((value, key) => `${sweep.keys[key].name}=${value}`) : [];
  const heading = plotText(`${STATES[cell.state].sign} ${outcomeText(cell)}`);
  return [`<b>${heading}</b>`, ...[...settings, ...more].filter(Boolean).map(plotText)].join("<br>");
}

function plotAxis(title, more = {}) {
  return {
    title: { text: plotText(shortened(title, 44)), standoff: 8, font: { size: 11 } },
    gridcolor: "#edf0f4", linecolor: "#c9d0da", zeroline: false, automargin: true, exponentformat: "e", ...more,
  };
}

// A trace's `meta` lists its cell, or the cell of each of its points; a click on it chooses that cell.
function plot(element, traces, layout, whenEmpty) {
  if (!window.Plotly || !traces.length) {
    window.Plotly?.purge(element);
    element.className = "plot empty";
    fill(element, window.Plotly ? whenEmpty : "No plots: plotly was not installed where this report was written.");
    return;
  }
  if (element.classList.contains("empty")) fill(element).classList.remove("empty");
  const fresh = !element.data;
  Plotly.react(element, traces, {
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: "#5a6575" },
    margin: { l: 52, r: 10, t: 24, b: 40 },
    hovermode: "closest",
    hoverlabel: { bgcolor: "#fff", bordercolor: "#c9d0da", font: { color: "#1b2430", size: 11 }, align: "left" },
    showlegend: false,
    ...layout,
  }, { responsive: true, displaylogo: false, modeBarButtons: [["zoom2d", "pan2d", "resetScale2d", "toImage"]] });
  if (fresh) {
    element.on("plotly_click", ({ points: [point] }) => {
      const ids = point.data.meta;
      toggleChoice([cellById.get(ids[ids.length > 1 ? point.pointNumber : 0])]);
    });
  }
}
