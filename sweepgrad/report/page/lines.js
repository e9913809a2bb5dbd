// Which lines stand for some cells, and the name and style of each. A line has one cell, or the seeds of one setting.

const MOST_CURVES = 120;
const MOST_NAMED = 12; // Up to this many settings get a line style each; more are styled by their outcome.
const DASHES = ["7px,3px", "2px,3px", "10px,3px,2px,3px", "4px,4px", "14px,4px", "7px,3px,2px,3px,2px,3px", "1px,5px"];
const BASELINE_COLOUR = "#00c2e0";
const WIDE = 7;

const outcomes = [...new Set([...sweep.findings.map(({ title }) => title), ...cells.flatMap((cell) => cell.outcomes)])].filter(
  (outcome) => outcome !== "equivalent",
);
const settingsOf = (some) => [...new Set(some.map(settingOf))];
const everySetting = settingsOf(cells.filter((cell) => cell.asked));
const nthDash = (place) => DASHES[place % DASHES.length];

// A run that diverged or did not end would bend or cut the mean, and so keeps a line of its own.
function bySeeds(some, averaged) {
  const isWhole = (cell) => !cell.divergence && !["failed", "unfinished"].includes(cell.state);
  return [...groupBy(some, (cell) => (averaged && isWhole(cell) ? settingOf(cell) : cell)).values()];
}

// The role of each cell that others are held against.
function backdrops(drawn, role) {
  const others = drawn.filter((cell) => cell[role] !== cell.id || !cell.asked).map((cell) => cellById.get(cell[role]));
  return [...new Set(others.filter(hasHistory))].map((cell) => [cell, role]);
}

// `paired` are the references' settings if there are several. Each has a colour, which its cells share.
function wideLine(some, role, paired, isTheOnlyOne) {
  const [cell] = some;
  const pair = paired.indexOf(settingOf(cell));
  const diverged = cell.divergence ? ", diverged" : "";
  const look = (name, color, opacity, rank) => ({ cells: some, name: name + diverged, line: { color, width: WIDE, dash: "solid" }, opacity, rank, isWide: true });
  if (pair >= 0) return look(`${referenceTag(cell)}: ${settingOf(cell)}${role === "baseline" ? " (baseline)" : ""}`, COLOURS[pair], 0.3, 100 * pair);
  if (role === "baseline") return look("baseline", BASELINE_COLOUR, 0.3, -1);
  const name = sweep.side_by_side.length ? "the other command" : "reference";
  return look(isTheOnlyOne && referenceTag(cell) ? `${referenceTag(cell)}: ${settingOf(cell)}` : name, themeColour("ink"), 0.2, -2);
}

function lineName(some, nameOf) {
  const [cell] = some;
  const trouble = [...new Set(some.flatMap((own) => (own.causes.length || own.divergence || own.error ? own.outcomes : [])))].join(", ");
  const seeds = seedGroupOf.get(cell.id)?.cells.length;
  const name = seeds && nameOf(cell) !== cell.label ? nameOf(cell) : `${STATES[cell.look].sign} ${nameOf(cell)}`;
  return name + (some.length > 1 && some.length < seeds ? ` (${some.length} of ${seeds} seeds)` : "") + (trouble && `: ${trouble}`);
}

function namedLines(bundles, paired) {
  const settings = settingsOf(bundles.flat());
  const isBySeed = settings.length === 1 && bundles.length <= MOST_NAMED && bundles.every((some) => some.length === 1);
  const nameOf = isBySeed ? (cell) => cell.label : settingOf;
  const drawn = [...new Set(bundles.flat().map(nameOf))];
  // While the palette has room for all, a setting keeps its colour whatever is chosen.
  const names = isBySeed || everySetting.length > MOST_NAMED ? drawn : [...new Set([...everySetting, ...drawn])];
  return bundles.map((some) => {
    const [cell] = some;
    const [place, pair] = [names.indexOf(nameOf(cell)), pairOf(cell, paired)];
    const [name, opacity] = [lineName(some, nameOf), cell.divergence ? 0.55 : 1];
    if (pair >= 0) {
      const siblings = [...new Set(bundles.flat().filter((other) => pairOf(other, paired) === pair).map(nameOf))];
      const line = { color: COLOURS[pair], width: 1.6, dash: nthDash(siblings.indexOf(nameOf(cell))) };
      return { cells: some, name: `${name} (against ${referenceTag(referenceOf(cell))})`, line, opacity, rank: 100 * pair + 1 + place };
    }
    // Layouts of one training lie on top of each other, and only dashes let each show.
    const isAlone = (cell.isOwnReference || !cell.reference) && place < COLOURS.length;
    const line = { color: COLOURS[(paired.length + place) % COLOURS.length], width: 1.6, dash: isAlone ? "solid" : nthDash(place) };
    return { cells: some, name, line, opacity, rank: 100 * paired.length + place };
  });
}

const pairOf = (cell, paired) => (referenceOf(cell) ? paired.indexOf(settingOf(referenceOf(cell))) : -1);

// A cell with several causes has a line for each, the narrower on the wider.
function linesByOutcome(cell, paired, opacity) {
  const pair = pairOf(cell, paired);
  if (sweep.best?.cells.includes(cell.id) && !cell.causes.length && !cell.divergence) {
    return { cells: [cell], name: `★ best: ${sweep.best.label}`, line: { color: themeColour("ink"), width: 2, dash: "solid" }, opacity: 1, rank: 0 };
  }
  return cell.outcomes.map((name, place) => {
    const rank = outcomes.indexOf(name);
    const width = 1.6 + 1.4 * (cell.outcomes.length - 1 - place);
    const color = rank < 0 ? STATES.equivalent.colour : [STATES.bug.colour, ...COLOURS][rank % (COLOURS.length + 1)];
    const line = rank < 0 ? { color, width: 1.2, dash: "solid" } : { color, width, dash: nthDash(rank) };
    if (pair < 0) return { cells: [cell], name, line, opacity, rank: rank + 1 };
    const against = `${name} (against ${referenceTag(referenceOf(cell))})`;
    return { cells: [cell], name: against, line: { ...line, color: COLOURS[pair] }, opacity, rank: 100 * pair + rank + 2 };
  });
}

const isAveraged = (wanted) => view.seeds === "mean" && seedGroupOf.size > 0 && settingsOf(wanted.filter((cell) => cell.asked)).length <= MOST_NAMED;
const drawnOf = (wanted) => (isAveraged(wanted) ? wanted : sample(wanted, MOST_CURVES));

// Gives the lines, the wide ones first, and how many references are left out since no reader could tell them apart.
function linesOf(wanted, minus) {
  const [drawn, averaged] = [drawnOf(wanted), isAveraged(wanted)];
  let references = minus === "baseline" ? [] : backdrops(drawn, "reference");
  const settings = settingsOf(references.map(([cell]) => cell));
  const leftOut = settings.length > COLOURS.length && !minus ? settings.length : 0;
  if (leftOut) references = [];
  const paired = settings.length > 1 && settings.length <= COLOURS.length ? settings : [];
  const roleOf = new Map([...references, ...(minus === "reference" ? [] : backdrops(drawn, "baseline"))]);
  const wide = bySeeds([...roleOf.keys()], averaged).map((some) => wideLine(some, roleOf.get(some[0]), paired, settings.length === 1));

  const narrow = drawn.filter((cell) => !roleOf.has(cell) && (cell.asked || !leftOut));
  const isSearch = sweep.best || new Set(narrow.map((cell) => cell.state + cell.causes.map(({ id }) => id))).size === 1;
  const isNamed = settingsOf(narrow).length <= MOST_NAMED && (isSearch || averaged || view.chosen.size || paired.length);
  const lines = isNamed ? namedLines(bySeeds(narrow, averaged), paired) : narrow.flatMap((cell) => linesByOutcome(cell, paired, narrow.length > 40 ? 0.65 : 1));
  return { lines: [...wide, ...lines], leftOut };
}
