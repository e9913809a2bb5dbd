// The sweep's cells, unpacked from what data.py wrote.

const sweep = JSON.parse(byId("sweep-data").textContent);
for (const key of sweep.keys) key.brief = distinguished(key.values, 32);

// Each has a sign and a marker of its own, so that none is told by colour alone.
const STATES = {
  equivalent: { sign: "✓", word: "equivalent", colour: "#1a8a5f", marker: "circle" },
  unreferenced: { sign: "○", word: sweep.no_reference, colour: "#3d7f8a", marker: "pentagon" }, // inconclusive, for reference=none
  bug: { sign: "✕", word: `differs: ${sweep.kinds.bug}`, colour: "#d0342c", marker: "x" },
  recipe: { sign: "◆", word: `differs: ${sweep.kinds.recipe}`, colour: "#d98a00", marker: "diamond" },
  inconclusive: { sign: "?", word: "inconclusive", colour: "#2f6fd0", marker: "square" },
  failed: { sign: "!", word: "failed", colour: "#8a3fb0", marker: "triangle-up" },
  skipped: { sign: "–", word: "skipped", colour: "#8993a1", marker: "cross" },
  unfinished: { sign: "…", word: "not finished", colour: "#8993a1", marker: "triangle-down" },
  diverged: { sign: "↗", word: "diverged", colour: "#c2571a", marker: "bowtie" }, // no verdict: a cell with any may diverge
};

const heldAgainst = new Set(sweep.cells.filter((cell) => cell.reference !== cell.id).map((cell) => cell.reference));

function unpack(packed) {
  const text = (place) => sweep.texts[place];
  const cell = { findings: [], metrics: [], changes: [], not_finite: [], unusual: [], ...packed };
  cell.causes = (packed.causes ?? []).map(([id, kind, evidence, fix, lines]) => ({ id, kind, evidence: text(evidence), fix: text(fix), lines: text(lines) }));
  cell.checks = (packed.checks ?? []).map(([name, answer, error, limit, detail]) => ({ name, answer, error, limit, detail: text(detail) }));
  for (const name of ["notes", "unjudged"]) cell[name] = (packed[name] ?? []).map(text);
  for (const name of ["reason", "divergence", "caveat", "hardware", "provenance"]) cell[name] = text(packed[name]);
  cell.faults = (packed.faults ?? []).map(([setting, meaning]) => ({ setting, meaning: text(meaning) }));
  cell.logs = text(packed.logs)?.split("\n") ?? [];
  if (packed.error) {
    const [rank, exception, traceback, log] = packed.error;
    cell.error = { rank, exception: text(exception), traceback: text(traceback), log };
  }
  cell.values = cell.at.map((place, key) => sweep.keys[key].values[place]);
  cell.brief = cell.at.map((place, key) => sweep.keys[key].brief[place]);
  cell.settings = cell.values.map((value, key) => `${sweep.keys[key].name}=${value}`);
  cell.asked = !packed.label; // Only a reference that the sweep added brings a label of its own.
  cell.label ??= cell.settings.join(" ");
  cell.isOwnReference = cell.reference === cell.id;
  cell.isReference = cell.isOwnReference && (!cell.asked || heldAgainst.has(cell.id)); // In a search, most are only their own.
  const kind = cell.causes.some((cause) => cause.kind === "bug") ? "bug" : "recipe";
  cell.state = cell.verdict === "differs" ? kind : (cell.verdict ?? "unfinished");
  const hasAFault = cell.causes.length > 0 || cell.state === "failed";
  cell.look = cell.divergence && !hasAFault ? "diverged" : cell.state; // its colour and sign
  cell.outcomes = cell.causes.length ? [...new Set(cell.causes.map((cause) => cause.id))] : [STATES[cell.look].word];
  if (cell.divergence && hasAFault) cell.outcomes.push("diverged");
  cell.outcome = cell.outcomes.join(", ");
  return cell;
}

const cells = sweep.cells.map(unpack);
const cellById = new Map(cells.map((cell) => [cell.id, cell]));
const cellsOf = (ids) => ids.map((id) => cellById.get(id));
const baselines = new Set(cells.map((cell) => cellById.get(cell.baseline)).filter(Boolean));

const askedCells = cells.filter((cell) => cell.asked);
const isOneRun = askedCells.length === 1 && !sweep.tuning; // as an audit is
const referenceOf = (cell) => cellById.get(cell.reference);

// A setting is the cells that differ only in their seed.
const seedGroupOf = new Map(sweep.seed_groups.flatMap((group) => group.cells.map((id) => [id, group])));
const settingOf = (cell) => seedGroupOf.get(cell.id)?.label ?? (seedGroupOf.size ? cell.label.replace(/ seed=\d+/, "") : cell.label);

// Where cells are held against several references, each has a tag, such as R2, in the plots and the table.
const referenceSettings = [...new Set(cells.filter((cell) => !cell.isOwnReference && referenceOf(cell)).map(referenceOf).map(settingOf))];
function referenceTag(cell) {
  const place = cell && referenceSettings.length > 1 ? referenceSettings.indexOf(settingOf(cell)) : -1;
  return place < 0 ? null : `R${place + 1}`;
}

// A reference that the sweep added is not one of its cells, in any count on the page.
function countOf(some) {
  const added = some.filter((cell) => !cell.asked).length;
  if (!added) return counted(some.length, "cell");
  return added < some.length ? `${counted(some.length - added, "cell")} and ${counted(added, "reference")}` : counted(added, "reference");
}

// The command that `against` names. It has no reference of its own to be judged by.
const isTheOtherCommand = (cell) => sweep.side_by_side.length > 0 && !cell.asked && ["equivalent", "inconclusive"].includes(cell.look);

function outcomeText(cell) {
  if (isTheOtherCommand(cell)) return "the other command";
  if (cell.isReference && cell.look === "equivalent") return "reference";
  return cell.outcome + (cell.isReference ? " (reference)" : "");
}

function faultText(cell) {
  const here = cell.state === "inconclusive" ? "This cell could not be judged." : "No harm showed in this cell, but it will with another layout or other data.";
  return cell.faults.map(({ setting, meaning }) => `${setting} is wrong on purpose: ${meaning}. ${here}`).join(" ");
}

const faultBadges = (cell) => cell.faults.map(({ setting }) => el("span", { class: "badge fault", title: faultText(cell) }, `⚠ ${setting} is a fault`));

const badge = (state, text = STATES[state].word) => el("span", { class: `badge ${state}` }, `${STATES[state].sign} ${text}`);
const metricName = (name) => `${sweep.metric_kind} ${name.replace(/^loss\//, "loss: ")}`;
const changedFrom = (cell) => (cell.baseline ? "baseline" : "reference");
const metricChange = (cell, place) => (cell[changedFrom(cell)] === cell.id ? null : cell.changes[place]);
const finalMetric = (cell, place) => (cell.not_finite.includes(place) ? "nan" : figure(cell.metrics[place]));

function groupBy(some, nameOf) {
  const groups = new Map();
  for (const item of some) {
    const name = nameOf(item);
    if (!groups.has(name)) groups.set(name, []);
    groups.get(name).push(item);
  }
  return groups;
}

// At most `most` cells, evenly spread within each outcome. The rarest outcomes are served first, so none is lost.
function sample(some, most) {
  const groups = [...groupBy(some, (cell) => cell.outcome).values()].sort((a, b) => a.length - b.length);
  const kept = new Set();
  groups.forEach((group, place) => {
    const share = Math.min(group.length, Math.floor((most - kept.size) / (groups.length - place)));
    for (let n = 0; n < share; n++) kept.add(group[Math.floor((n * group.length) / share)]);
  });
  return some.filter((cell) => kept.has(cell));
}
