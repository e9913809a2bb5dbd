// The points of a curve: as they were logged, smoothed, or averaged over seeds. A point is [x, y], and y is null in a gap.

const histories = new Map(Object.entries(JSON.parse(byId("curves-data").textContent)));
const hasHistory = (cell) => cell && histories.get(cell.id)?.steps.length;
const MOST_SMOOTHING = 10;
const WIDEST_KERNEL = 0.05; // The Gaussian's standard deviation at that, as a share of the curve's length.

// Differences come ready-made, since these curves are thinned and rounded.
function historyOf(cell, minus) {
  const own = histories.get(cell.id);
  return minus && cell[minus] !== cell.id ? (own.minus[minus]?.[view.x] ?? own.minus[minus]?.steps) : own;
}

// A long curve is thinned to its extremes. Whatever averages it needs `ofMeans`: the true mean of each span.
function curvePoints(cell, curve, minus, ofMeans = false) {
  const history = historyOf(cell, minus);
  if (!history || !Object.hasOwn(history.series, curve)) return [];
  const [values, places] = ofMeans && Object.hasOwn(history.means, curve) ? history.means[curve] : history.series[curve];
  const isItself = minus && cell[minus] === cell.id;
  return places.map((place, n) => [history[view.x][place], isItself && values[n] != null ? 0 : values[n]]).filter(([x]) => x != null);
}

// Between its points lie some that only one of the two runs has, so a line would show differences that nobody measured.
const isUnpaired = (cell, curve, minus) => Boolean(historyOf(cell, minus)?.unpaired.includes(curve));

// Centred, since a trailing average would make the run with fewer updates seem to lag.
function smoothed(points, amount) {
  if (!amount || points.length < 3) return points;
  const width = (points.at(-1)[0] - points[0][0]) * WIDEST_KERNEL * (amount / MOST_SMOOTHING);
  return points.map(([x, y]) => {
    if (y == null || !width) return [x, y];
    let [sum, weights] = [0, 0];
    for (const [otherX, otherY] of points) {
      const distance = (otherX - x) / width;
      if (otherY == null || Math.abs(distance) > 3) continue;
      const weight = Math.exp((-distance * distance) / 2);
      sum += weight * otherY;
      weights += weight;
    }
    return [x, sum / weights];
  });
}

// What its line shows at x. Null outside it and in a gap.
function valueAt(points, x) {
  const after = points.findIndex(([own]) => own >= x);
  if (after >= 0 && points[after][0] === x) return points[after][1];
  if (after < 1) return null;
  const [[x0, y0], [x1, y1]] = [points[after - 1], points[after]];
  return y0 == null || y1 == null ? null : y0 + ((y1 - y0) * (x - x0)) / (x1 - x0);
}

// Triples of x, the curves' mean and their sample standard deviation, where all of them have a value.
function meanOverSeeds(curves) {
  const longest = curves.reduce((most, points) => (points.length > most.length ? points : most));
  return longest.map(([x]) => {
    const values = curves.map((points) => valueAt(points, x));
    if (values.includes(null)) return [x, null, null];
    const mean = values.reduce((sum, value) => sum + value) / values.length;
    return [x, mean, Math.hypot(...values.map((value) => value - mean)) / Math.sqrt(values.length - 1)];
  });
}
