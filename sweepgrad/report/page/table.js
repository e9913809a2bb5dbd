// The table of cells. It holds a page of rows at a time, so that it costs the same in a sweep of any size.

const PAGE_ROWS = 50;
const tableView = { column: null, direction: 1, rows: PAGE_ROWS, open: new Set() };
const natural = new Intl.Collator("en", { numeric: true });

function keyColumn({ name, values }, key) {
  const numeric = values.every((value) => value === "null" || Number.isFinite(Number(value || NaN)));
  return {
    title: name,
    value: (cell) => (!numeric ? cell.values[key] : cell.values[key] === "null" ? null : Number(cell.values[key])),
    show: (cell) => el("span", { title: cell.values[key] }, cell.brief[key]),
  };
}

function figureColumn(title, value, show = (cell) => figure(value(cell))) {
  return { title, value, show, right: true };
}

// A field of CellResult, as its Column in results.py describes it.
function fieldColumn({ name, title, format, timed }) {
  const caveat = (cell) => (timed && cell[name] ? cell.caveat : null);
  return figureColumn(title, (cell) => cell[name], (cell) => el("span", { title: caveat(cell) }, caveat(cell) && "~", FORMATS[format](cell[name])));
}

function metricColumns() {
  if (!sweep.metrics.length) return figureColumn("last training loss", (cell) => cell.loss);
  return sweep.metrics.map((name, place) => figureColumn(`final ${name}`, (cell) => cell.metrics[place], (cell) => finalMetric(cell, place)));
}

const tableColumns = [
  ...sweep.keys.map(keyColumn),
  {
    title: "verdict",
    value: (cell) => `${Object.keys(STATES).indexOf(cell.state)} ${cell.outcome}`,
    show: (cell) => badge(cell.state, outcomeText(cell)),
  },
  ...sweep.columns.flatMap((column) => (column.name === "metrics" ? metricColumns() : fieldColumn(column))),
].filter((column) => !column.right || cells.some((cell) => column.value(cell) != null));

// Cells without a value come last in either direction.
function sortedRows() {
  const { column, direction } = tableView;
  if (!column) return view.shown;
  const order = ([a], [b]) => (a == null || b == null ? (a == null) - (b == null) : direction * (typeof a === "string" ? natural.compare(a, b) : a - b));
  return view.shown.map((cell) => [column.value(cell), cell]).sort(order).map(([, cell]) => cell);
}

function tableHeading(column) {
  const sorted = tableView.column === column;
  const onclick = () => {
    Object.assign(tableView, { column, direction: sorted ? -tableView.direction : 1 });
    drawTable();
  };
  const sort = sorted ? (tableView.direction > 0 ? "ascending" : "descending") : null;
  return el("th", { class: column.right && "right", "aria-sort": sort }, el("button", { class: "bare", onclick }, column.title));
}

function chooser(some, label) {
  const box = el("input", { type: "checkbox", "aria-label": label, title: label, onchange: () => toggleChoice(some) });
  box.checked = some.length > 0 && some.every((cell) => view.chosen.has(cell));
  return box;
}

function tableRows(cell) {
  const open = tableView.open.has(cell);
  const onclick = () => {
    tableView.open[open ? "delete" : "add"](cell);
    drawTable();
  };
  return [
    el("tr", { class: "cell", "data-id": cell.id },
      el("td", {}, chooser([cell], "Choose this cell")),
      tableColumns.map((column) => el("td", { class: column.right && "right" }, column.show(cell))),
      el("td", { class: "right" }, el("button", { "aria-expanded": open, onclick }, open ? "Close" : "Open"))),
    open && el("tr", { class: "open" }, el("td", { colspan: tableColumns.length + 2 }, detail(cell))),
  ];
}

function drawTable() {
  const table = byId("table");
  const controls = () => [...table.querySelectorAll("th button, th input, tr.cell button, tr.cell input")];
  const focused = controls().indexOf(document.activeElement);
  const rows = sortedRows().slice(0, tableView.rows);
  fill(table,
    el("thead", {}, el("tr", {}, el("th", {}, chooser(view.shown, "Choose all that pass the filter")), tableColumns.map(tableHeading), el("th"))),
    el("tbody", {}, rows.map(tableRows)));
  controls()[focused]?.focus({ preventScroll: true }); // The keyboard keeps its place in the new rows.
  const more = () => {
    tableView.rows += 10 * PAGE_ROWS;
    drawTable();
  };
  fill(byId("table-note"),
    !rows.length && "No cell passes the filter.",
    rows.length < view.shown.length && [el("button", { onclick: more }, "Show more"), ` ${figure(rows.length)} of ${counted(view.shown.length, "row")}. `],
    rows.some((cell) => cell.caveat) && "~ marks a timing that is not representative; the opened row says why.");
}
