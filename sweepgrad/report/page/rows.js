// A sortable table. It holds a page of rows at a time, so that it costs the same in a sweep of any size.
// A column has a `name` for the address, a `title`, and for an item its `value` to sort by and what to `show`.

const PAGE_ROWS = 50;
const natural = new Intl.Collator("en", { numeric: true });

// `cellOf` gives a cell that has the item's value for this key.
function keyColumn(key, cellOf = (cell) => cell) {
  const { name, values } = sweep.keys[key];
  const numeric = values.every((value) => value === "null" || isNumber(value));
  const sortable = (value) => (!numeric ? value : value === "null" ? null : Number(value));
  return {
    name: `key:${name}`,
    title: name.replace(/^(task|script)_args\./, "$&\u200b"),
    value: (item) => sortable(cellOf(item).values[key]),
    show: (item) => el("span", { title: cellOf(item).values[key] }, cellOf(item).brief[key]),
  };
}

const cellsOfBox = new WeakMap();

function chooser(some, label) {
  const box = el("input", { type: "checkbox", "aria-label": label, title: label, onchange: () => toggleChoice(some) });
  cellsOfBox.set(box, some);
  return box;
}

// A choice changes no row, so the tables are not drawn again for it.
function tickBoxes() {
  for (const box of document.querySelectorAll(".rows input[type=checkbox]")) {
    const some = cellsOfBox.get(box);
    box.checked = some.length > 0 && some.every((cell) => view.chosen.has(cell));
  }
}

// A sort is a column's name, with a minus in front for the largest first.
function rememberTable(sort, rows, columns, first = "") {
  remember(sort, oneOf(columns.flatMap(({ name }) => [name, `-${name}`]), first));
  remember(rows, {
    read: (text) => (/^\d+$/.test(text) ? Math.max(PAGE_ROWS, Math.min(cells.length, Number(text))) : PAGE_ROWS),
    write: (count) => (count > PAGE_ROWS ? String(count) : ""),
  });
}

// Items without a value come last in either direction.
function sorted(items, columns, sort) {
  const column = columns.find(({ name }) => name === sort.replace(/^-/, ""));
  if (!column) return items;
  const direction = sort.startsWith("-") ? -1 : 1;
  const order = ([a], [b]) => (a == null || b == null ? (a == null) - (b == null) : direction * (typeof a === "string" ? natural.compare(a, b) : a - b));
  return items.map((item) => [column.value(item), item]).sort(order).map(([, item]) => item);
}

function sortHeading({ name, title, right, help }, sort) {
  const state = view[sort] === name ? "ascending" : view[sort] === `-${name}` ? "descending" : null;
  const onclick = () => change({ [sort]: state === "ascending" ? `-${name}` : name });
  return el("th", { class: right && "right", "aria-sort": state }, el("button", { class: "bare", title: help, onclick }, title));
}

// A table that is wider than the page is set tighter. If that is not enough, each row's figures get a line of their own.
function fitTable(table) {
  const fits = () => table.offsetWidth <= table.parentElement.clientWidth;
  if (fits()) return;
  table.classList.add("tight");
  if (fits()) return;
  table.classList.remove("tight");
  const widths = [...table.rows[0].cells].map((heading) => Math.ceil(heading.getBoundingClientRect().width));
  for (const row of table.querySelectorAll("tr:not(.open)")) {
    widths.forEach((width, place) => (row.cells[place].style.width = `${width}px`));
  }
  table.classList.add("wrapped");
}

// `row` makes an item's rows from its columns' `td`s, and `corner` heads what it puts before them. `count` says
// how many some items are. Gives the items drawn.
function drawRows({ table, note, sort, rows, columns, corner, row, count }, items) {
  const some = sorted(items, columns, view[sort]).slice(0, view[rows]);
  const card = table.parentElement;
  card.style.minHeight = `${card.offsetHeight}px`; // Or the page would scroll up while the table is measured.
  table.classList.remove("tight", "wrapped");
  fill(table,
    el("thead", {}, el("tr", {}, el("th", {}, corner), columns.map((column) => sortHeading(column, sort)))),
    el("tbody", {}, some.map((item) => row(item, columns.map((column) => el("td", { class: column.right && "right" }, column.show(item)))))));
  fitTable(table);
  card.style.minHeight = "";
  tickBoxes();
  const more = el("button", { onclick: () => change({ [rows]: view[rows] + 10 * PAGE_ROWS }) }, "Show more");
  fill(note,
    !some.length && "No cell passes the filter.",
    some.length < items.length && [more, ` Showing ${count(some)}, of ${count(items)}. `]);
  return some;
}
