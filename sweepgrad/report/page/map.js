// The verdict map: a pivot table with some of the varying keys across, and the others down.

const MAP_CHARACTER = 10; // pixels, roughly, with room left for the rows' headings
const ROOMY = 6; // With no more columns than this, a tile has room for its cause's name.

const mapped = askedCells;
const mapKeys = sweep.keys.map((_, key) => key);
const spot = (cell, keys) => keys.map((key) => cell.at[key]).join();
let tiles = new Map();

// The combinations that occur, in grid order, each as one cell that has it.
function combinations(keys) {
  const found = [...new Map(mapped.map((cell) => [spot(cell, keys), cell])).values()];
  return found.sort((a, b) => keys.reduce((order, key) => order || a.at[key] - b.at[key], 0));
}

// A heading needs its own width only where it is wider than all that lies under it.
function widthOf(keys) {
  return keys.reduceRight((under, key) => {
    const places = [...new Set(mapped.map((cell) => cell.at[key]))];
    return places.reduce((sum, place) => sum + Math.max(under, sweep.keys[key].brief[place].length + 1), 0);
  }, 4);
}

// Keys with short values go innermost, and as many across as fit. A small sweep keeps room for names in its tiles.
function firstAcross() {
  const longest = (key) => sweep.keys[key].values.reduce((most, value) => Math.max(most, value.length), 0);
  let across = [];
  for (const key of [...mapKeys].sort((a, b) => longest(a) - longest(b))) {
    const wider = [key, ...across];
    const fits = combinations(wider).length <= (mapped.length <= 72 ? ROOMY : Infinity) && widthOf(wider) <= byId("map").clientWidth / MAP_CHARACTER;
    if (fits && wider.length < mapKeys.length) across = wider;
  }
  return across;
}

// The heading that starts at `place`, spanning the neighbours that share it and every heading outside it.
function mapHeading(lines, place, keys, depth, scope) {
  const outer = keys.slice(0, depth + 1);
  const own = spot(lines[place], outer);
  if (place && spot(lines[place - 1], outer) === own) return null;
  let span = 1;
  while (place + span < lines.length && spot(lines[place + span], outer) === own) span++;
  const onclick = () => toggleChoice(view.shown.filter((cell) => cell.asked && spot(cell, outer) === own));
  return el("th", { scope, [`${scope}span`]: span },
    el("button", { class: "bare", title: lines[place].settings[keys[depth]], onclick }, lines[place].brief[keys[depth]]));
}

function tile(cell, roomy) {
  const [{ sign }, { word }] = [STATES[cell.look], STATES[cell.state]];
  const warning = cell.faults.length && el("b", { class: "fault" }, roomy ? "⚠ faulty setting" : "⚠");
  const marks = [...cell.findings, !roomy && cell.isReference && "R", baselines.has(cell) && "B"].filter(Boolean);
  const brief = cell.divergence && cell.look !== "diverged" ? sign + STATES.diverged.sign : sign;
  const text = [roomy ? `${sign} ${outcomeText(cell)}\u00a0` : brief, el("sup", {}, marks.join()), roomy && " ", warning];
  const title = [cell.label, word + (cell.isReference ? " (reference)" : ""), ...cell.causes.map((cause) => cause.id), cell.divergence, faultText(cell)].filter(Boolean).join("\n");
  const button = el("button", { class: `tile ${cell.look}`, title, "aria-label": title, "data-id": cell.id, onclick: () => toggleChoice([cell]) }, text);
  tiles.set(cell, button);
  return button;
}

// The keys across, if the reader has placed them. "none" is no key at all.
remember("across", {
  read(text) {
    const keys = [...new Set(text.split(","))].map((name) => sweep.keys.findIndex((key) => key.name === name));
    return text === "none" ? [] : keys.includes(-1) ? null : keys;
  },
  write: (keys) => (keys ? keys.map((key) => sweep.keys[key].name).join() || "none" : ""),
});

function drawMap() {
  const across = view.across ?? firstAcross();
  drawPivot(across);
  while (!view.across && across.length && byId("map").scrollWidth > byId("map").clientWidth) {
    across.shift();
    drawPivot(across);
  }
}

// The map scrolls by itself, and the page may also carry its top under the bar.
function keepMapHeadings() {
  const covered = byId("bar").getBoundingClientRect().bottom - byId("map").getBoundingClientRect().top;
  byId("map").style.setProperty("--covered", `${Math.max(0, covered - 1)}px`);
}

function drawPivot(across) {
  const down = mapKeys.filter((key) => !across.includes(key));
  const [rows, columns] = [combinations(down), combinations(across)];
  // Keys that move together leave a pivot nearly empty, and as large as the square of the sweep.
  if (across.length && rows.length * columns.length > 2000 + 8 * mapped.length) return drawPivot([]);
  const at = groupBy(mapped, (cell) => `${spot(cell, down)} ${spot(cell, across)}`);
  const roomy = columns.length <= ROOMY;
  tiles = new Map();

  const head = across.map((key, depth) => el("tr", {},
    el("th", { class: "key across", colspan: Math.max(1, down.length) }, `${sweep.keys[key].name} →`),
    columns.map((_, place) => mapHeading(columns, place, across, depth, "col"))));
  const names = el("tr", {}, down.map((key) => el("th", { class: "key" }, `${sweep.keys[key].name} ↓`)));
  const body = rows.map((row, place) => el("tr", {},
    down.length ? down.map((_, depth) => mapHeading(rows, place, down, depth, "row")) : el("th"),
    columns.map((column) => el("td", {}, at.get(`${spot(row, down)} ${spot(column, across)}`)?.map((cell) => tile(cell, roomy))))));
  fill(byId("map"), el("table", { class: roomy ? "roomy" : null }, el("thead", {}, head, names), el("tbody", {}, body)));

  fill(byId("axes"), mapped.length > 1 && mapKeys.map((key) => {
    const isAcross = across.includes(key);
    const onclick = () => change({ across: isAcross ? across.filter((other) => other !== key) : [key, ...across] });
    return el("button", { title: `Move to the ${isAcross ? "rows" : "columns"}`, onclick }, `${sweep.keys[key].name} ${isAcross ? "→" : "↓"}`);
  }));
  markMap();
}

function markMap() {
  const shown = new Set(view.shown);
  for (const [cell, button] of tiles) {
    button.classList.toggle("out", !shown.has(cell) && !view.chosen.has(cell));
    button.setAttribute("aria-pressed", view.chosen.has(cell));
  }
}
