// The table of cells, and what its words mean.

function figureColumn(name, title, help, value, show = (cell) => figure(value(cell))) {
  return { name, title, help, value, show, right: true };
}

// A field of CellResult, as its Column in results.py describes it. It has the same heading as in the terminal.
function fieldColumn({ name, title, short, legend, format, timed }) {
  const caveat = (cell) => (timed && cell[name] ? cell.caveat : null);
  const warned = (cell) => timed && cell[name] && cell.faults.length && el("span", { title: faultText(cell) }, "⚠ ");
  return figureColumn(name, short ?? title, legend, (cell) => cell[name],
    (cell) => [warned(cell), el("span", { title: caveat(cell) }, caveat(cell) && "~", FORMATS[format](cell[name]))]);
}

function metricColumns() {
  const small = cells.some((cell) => sweep.metrics.some((_, place) => metricChange(cell, place) != null));
  const about = sweep.metric_kind === "held-out" ? "on examples that were not trained on, after the last update." : `the last value that the script ${sweep.metric_kind} under that name.`;
  const help = `${sweep.metric_kind}: ${about}` + (small ? ` The small figure is the change from the ${baselines.size ? "baseline" : "reference"}.` : "");
  const metrics = sweep.metrics.map((name, place) => figureColumn(`eval/${name}`, metricName(name), help, (cell) => cell.metrics[place], (cell) => {
    const change = metricChange(cell, place);
    return [finalMetric(cell, place), change != null && el("small", { title: `against the ${changedFrom(cell)}` }, signed(change))];
  }));
  return [figureColumn("loss", "training loss", "training loss: of the last update, on its own examples.", (cell) => cell.loss), ...metrics];
}

// For a cell with no cause.
function plainBadge(cell) {
  if (cell.look === "diverged") return null;
  if (layoutOf(cell)) return layoutBadge(layoutOf(cell));
  if (isTheOtherCommand(cell)) return el("span", { class: "badge skipped" }, outcomeText(cell));
  return badge(cell.state, cell.divergence ? STATES[cell.state].word : outcomeText(cell));
}

function verdictBadges(cell) {
  const names = cell.causes.length ? cell.causes.map((cause) => badge(cause.kind, cause.id)) : plainBadge(cell);
  const saysReference = !cell.causes.length && !cell.divergence && !layoutOf(cell);
  const roles = [
    cell.look === "diverged" && STATES[cell.state].word,
    cell.isReference && !saysReference && "reference",
    cell.isReference && referenceTag(cell),
    baselines.has(cell) && "baseline",
  ].filter(Boolean);
  return [names, cell.divergence && badge("diverged"), faultBadges(cell), roles.length && el("small", {}, roles.join(", "))];
}

const referenceColumn = {
  name: "against",
  title: "against",
  help: "against: the reference that the cell is held against.",
  value: (cell) => referenceTag(referenceOf(cell)),
  show: (cell) => !cell.isOwnReference && el("span", { title: referenceOf(cell)?.label }, referenceTag(referenceOf(cell))),
};

const tableColumns = [
  ...sweep.keys.map((_, key) => keyColumn(key)),
  {
    name: "verdict",
    title: "verdict",
    value: (cell) => `${Object.keys(STATES).indexOf(cell.look)} ${cell.outcome} ${cell.faults.length}`,
    show: verdictBadges,
  },
  ...(referenceSettings.length > 1 ? [referenceColumn] : []),
  ...sweep.columns.flatMap((column) => (column.name === "metrics" ? metricColumns() : column.name === "loss" ? [] : fieldColumn(column))),
].filter((column) => !column.right || cells.some((cell) => column.value(cell) != null));

rememberTable("sort", "rows", tableColumns);
remember("open", SOME_CELLS);

function cellRows(cell, tds) {
  const open = view.open.has(cell);
  const opener = el("button", { "aria-expanded": open, onclick: () => change({ open: toggled(view.open, [cell]) }) }, open ? "Close" : "Open");
  return [
    el("tr", { class: "cell", "data-id": cell.id }, el("td", {}, chooser([cell], "Choose this cell"), opener), tds),
    open && el("tr", { class: "open" }, el("td", { colspan: tds.length + 1 }, detail(cell, "table"))),
  ];
}

function drawTable() {
  const corner = chooser(view.shown, "Choose all that pass the filter");
  const some = drawRows({ table: byId("table"), note: byId("table-note"), sort: "sort", rows: "rows", columns: tableColumns, corner, row: cellRows, count: countOf }, view.shown);
  fill(byId("words"), [
    ...new Set(tableColumns.map(({ help }) => help)),
    some.some((cell) => cell.caveat) && "~ marks a timing that is not representative. The opened row says why.",
    some.some((cell) => cell.faults.length) && "⚠ marks a setting that is wrong on purpose, though no harm showed in that cell. Do not copy it, however fast it is.",
  ].filter(Boolean).map((text) => el("p", {}, text)));
}
