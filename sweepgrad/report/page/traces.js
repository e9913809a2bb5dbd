// From a line to what Plotly draws for it: the curve, and under it a band over seeds or the curve before smoothing.

const DOTS = ["circle", "diamond", "square", "triangle-up", "cross", "triangle-down", "star", "x"]; // in place of each dash
const MOST_MARKED = 40; // A curve that is logged now and then has a dot at each of up to this many points.

function isMarked(points, cell, curve) {
  const values = points.map(([, y]) => y);
  // A value between two gaps has no line to be seen by.
  const isLonely = values.some((value, n) => value != null && values[n - 1] == null && values[n + 1] == null);
  const steps = histories.get(cell.id).steps.length;
  const isOccasional = curve.startsWith("eval/") || (values.length > 2 && 2 * values.length <= steps);
  return isLonely || (isOccasional && values.length <= MOST_MARKED);
}

function bandTrace(points, color) {
  const known = points.filter(([, mean]) => mean != null);
  const edge = [...known.map(([x, mean, spread]) => [x, mean + spread]), ...known.map(([x, mean, spread]) => [x, mean - spread]).reverse()];
  return { ...coordinates(edge), mode: "none", fill: "toself", fillcolor: `${color}30` };
}

const coordinates = (points) => ({ x: points.map(([x]) => x), y: points.map(([, y]) => y) });

// `isOneOfFew`: there is room to show a smoothed curve's own points as well.
function lineTraces({ cells: some, name, line, opacity, rank, isWide }, curve, minus, isOneOfFew) {
  const having = some.filter((cell) => curvePoints(cell, curve, minus).length);
  if (!having.length) return [];
  const [cell, isMean] = [having[0], having.length > 1];
  const curves = having.map((own) => smoothed(curvePoints(own, curve, minus, isMean || view.smoothing > 0), view.smoothing));
  const points = isMean ? meanOverSeeds(curves) : curves[0];
  const isDots = having.some((own) => isUnpaired(own, curve, minus));
  const hasDiverged = having.some((own) => own.divergence || (minus && cellById.get(own[minus]).divergence));
  const shared = { type: "scatter", name, legendrank: 10 + rank, showlegend: false, meta: having.map(({ id }) => id), hasDiverged };

  const under = [];
  if (isMean && !isDots && !isWide) under.push(bandTrace(points, line.color));
  if (!isMean && !isDots && !isWide && view.smoothing && isOneOfFew) {
    under.push({ ...coordinates(curvePoints(cell, curve, minus)), mode: "lines", line: { color: line.color, width: 1 }, opacity: 0.2 });
  }
  const about = isMean ? `<b>${plotText(shortened(name, 120))}</b><br>mean of ${having.length} seeds` : hoverText(cell);
  const main = {
    ...coordinates(points), line, opacity, isMain: true, isDots,
    mode: isDots ? "markers" : isMarked(points, cell, curve) ? "lines+markers" : "lines",
    marker: { color: line.color, size: isDots && points.length <= MOST_MARKED ? 7 : Math.max(4, line.width), symbol: isDots ? DOTS[DASHES.indexOf(line.dash) + 1] : "circle" },
    hovertemplate: `${about}<br><b>%{y:.6~g}</b>${view.smoothing ? ", smoothed," : ""} at %{x:,}<extra></extra>`,
  };
  return [...under.map((trace) => ({ ...shared, ...trace, hoverinfo: "skip" })), { ...shared, ...main }];
}

// The range of the runs that did not diverge. Null if there is no need for one, or nothing to go by.
function rangeWithoutDiverged(traces, isLog) {
  if (!traces.some((trace) => trace.hasDiverged)) return null;
  const values = traces.flatMap((trace) => (trace.hasDiverged ? [] : trace.y)).filter((y) => y != null && (!isLog || y > 0));
  const scaled = isLog ? values.map(Math.log10) : values;
  const [low, high] = [scaled.reduce((a, b) => Math.min(a, b), Infinity), scaled.reduce((a, b) => Math.max(a, b), -Infinity)];
  const margin = 0.06 * (high - low);
  return low < high ? [low - margin, high + margin] : null;
}
