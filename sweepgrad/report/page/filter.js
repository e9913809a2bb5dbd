// What the words in the filter mean. A cell must match each term, on one side of an `or`.
// A filter that matches nothing always says why.

// Letter case, quotes and spaces around signs make no difference, in what is typed or in a cell's values.
const tight = (text) => text.toLowerCase().replace(/\s+/g, " ").replace(/ ?([!<>]?=|[<>,]) ?/g, "$1");
const unquoted = (text) => text.replace(/["'\\]/g, "");
const QUOTED = /"(?:\\.|[^"\\])*"|'[^']*'/.source;
const WORD = new RegExp(`(?:${QUOTED}|\\S)+`, "g");
const TERM = new RegExp(`(?:${QUOTED}|[^,]|,(?![^,=<>"']+[=<>]))+`, "g"); // A comma ends it if a key follows.
const VALUE = new RegExp(`(?:${QUOTED}|\\[[^\\]]*\\]|\\{[^}]*\\}|[^,])+`, "g");
const SPELLINGS = new Map([["none", "null"]]);
const JOINERS = new Map([["and", "and"], ["&&", "and"], ["&", "and"], ["or", "or"], ["||", "or"], ["|", "or"]]);
const COMPARISONS = new Map([[">", (a, b) => a > b], [">=", (a, b) => a >= b], ["<", (a, b) => a < b], ["<=", (a, b) => a <= b]]);

function sameValue(typed, value) {
  return typed === value || SPELLINGS.get(typed) === value || (isNumber(typed) && isNumber(value) && Number(typed) === Number(value));
}

// Every key of a cell, whether it varies or not, and how to read its value.
const filterKeys = new Map(sweep.keys.map(({ name }, key) => [name, (cell) => cell.values[key]]));
for (const [name, usual] of [...sweep.usual, ...cells.flatMap((cell) => cell.unusual.map(([name]) => [name, null]))]) {
  if (!filterKeys.has(name)) filterKeys.set(name, (cell) => (cell.unusual.find(([own]) => own === name) ?? [name, usual])[1]);
}

// These are no settings. Any part of one of their texts matches.
const RESULT_KEYS = new Map([
  ["cause", (cell) => cell.causes.map((cause) => cause.id)],
  ["verdict", (cell) => [STATES[cell.state].word, cell.state === "unreferenced" ? "inconclusive" : cell.state, ...(cell.isReference ? ["reference"] : []), ...(cell.divergence ? ["diverged"] : [])]],
  ["id", (cell) => [cell.id]],
]);

// Measured numbers, which can be compared with < and >.
const FIGURE_KEYS = new Map([
  ...sweep.columns.filter(({ name }) => name !== "metrics").flatMap(({ name, title, short }) =>
    [name, short ?? title].map((spelling) => [spelling.replace(/ /g, "_"), (cell) => cell[name]])),
  ["loss", (cell) => cell.loss],
  ["train_loss", (cell) => cell.loss],
  ...sweep.metrics.flatMap((name, place) => [name, `eval/${name}`].map((spelling) => [tight(spelling), (cell) => cell.metrics[place]])),
]);

function anyText(cell) {
  const causes = cell.causes.flatMap((cause) => [cause.kind, sweep.kinds[cause.kind]]);
  return [cell.id, ...cell.values, STATES[cell.state].word, outcomeText(cell), ...causes, cell.faults.length ? "fault" : "", cell.error?.exception ?? ""];
}

const plain = (text) => unquoted(tight(text));
const listed = (names) => names.slice(0, 12).map((name) => shortened(name, 40)).join(", ") + (names.length > 12 ? ", …" : "");

// `width` finds task_args.model.width, unless a key has that very name.
function keysCalled(typed) {
  const names = [...filterKeys.keys()];
  const exact = names.filter((name) => name.toLowerCase() === typed);
  return exact.length ? exact : names.filter((name) => name.toLowerCase().endsWith(`.${typed}`));
}

// A number matches only itself, since world_size=1 must not find 16. Text that is no whole value may be the start of one.
function settingTest(name, typed, complain) {
  const valueOf = filterKeys.get(name);
  const values = [...new Set(cells.map(valueOf))].filter((value) => value != null);
  const whole = (wanted) => values.filter((value) => sameValue(wanted, plain(value)));
  const each = whole(unquoted(typed)).length ? [typed] : (typed.match(VALUE) ?? []);
  const matching = new Set(each.map(unquoted).flatMap((wanted) => {
    const found = whole(wanted).length || isNumber(wanted) ? whole(wanted) : values.filter((value) => plain(value).startsWith(wanted));
    if (!found.length) complain(`No cell has ${name}=${shortened(wanted, 40)}. Its values are: ${listed(values)}.`);
    return found;
  }));
  return (cell) => matching.has(valueOf(cell));
}

function textTest(textsOf, typed) {
  const wanted = unquoted(typed).split(",").filter(Boolean);
  return (cell) => textsOf(cell).some((text) => wanted.some((part) => plain(text).includes(part)));
}

function unknownKey(key, names) {
  const others = [...sweep.keys.map(({ name }) => name), ...RESULT_KEYS.keys(), ...sweep.metrics];
  return names.length ? `${key} could be any of: ${listed(names)}.` : `There is no key ${shortened(key, 40)}. Try: ${listed(others)}.`;
}

function comparisonTest(key, sign, typed, complain) {
  const names = keysCalled(key);
  const ofASetting = (cell) => filterKeys.get(names[0])(cell) ?? "";
  const numberOf = names.length === 1 ? (cell) => (isNumber(ofASetting(cell)) ? Number(ofASetting(cell)) : null) : FIGURE_KEYS.get(key);
  if (!numberOf) return complain(RESULT_KEYS.has(key) ? `${key} is not a number, so it takes = or !=.` : unknownKey(key, names));
  if (!isNumber(typed)) return complain(`${sign} needs a number, and ${shortened(typed, 40)} is none.`);
  const numbers = cells.map(numberOf).filter((value) => value != null).sort((a, b) => a - b);
  if (!numbers.length) return complain(`No cell has a number for ${key}.`);
  const test = (cell) => numberOf(cell) != null && COMPARISONS.get(sign)(numberOf(cell), Number(typed));
  if (!cells.some(test)) complain(`No cell has ${key}${sign}${typed}. It goes from ${figure(numbers[0])} to ${figure(numbers.at(-1))}.`);
  return test;
}

function equalityTest(key, typed, complain) {
  if (RESULT_KEYS.has(key)) {
    const test = textTest(RESULT_KEYS.get(key), typed);
    if (!cells.some(test)) complain(`No cell has ${key}=${shortened(typed, 40)}.`);
    return test;
  }
  const names = keysCalled(key);
  if (names.length === 1) return settingTest(names[0], typed, complain);
  return complain(FIGURE_KEYS.has(key) ? `${key} is measured, so compare it with < or >.` : unknownKey(key, names));
}

// Gives nothing for a term that cannot be read, and then has complained.
function termTest(term, complain) {
  const [, key, sign, typed] = term.match(/^\+*([^=<>"']+?)(!=|[<>]=?|=+)(.*)$/) ?? [];
  if (/^\(/.test(term)) return complain("Brackets are not read. Write it out, as in: a b or a c.");
  if (!key) {
    const test = textTest(anyText, term);
    if (!cells.some(test)) complain(`No cell has ${shortened(term, 40)} in its values, verdict or causes. Write KEY=VALUE or KEY>NUMBER.`);
    return test;
  }
  if (!typed) return () => true; // Its value is still being typed.
  if (COMPARISONS.has(sign)) return comparisonTest(key, sign, typed, complain);
  const test = equalityTest(key, typed, complain);
  return test && sign === "!=" ? (cell) => !test(cell) : test;
}

function parseFilter(text) {
  const [sides, complaints] = [[[]], new Set()];
  const complain = (said) => void complaints.add(said);
  let isNegated = false;
  for (const word of tight(text).match(WORD) ?? []) {
    if (JOINERS.get(word) === "or") sides.push([]);
    else if (word === "not") isNegated = !isNegated;
    else if (!JOINERS.has(word)) {
      const tests = (word.match(TERM) ?? []).filter((term) => /[^,"']/.test(term)).map((term) => termTest(term, complain));
      const negate = isNegated;
      if (tests.length) sides.at(-1).push((cell) => tests.every(Boolean) && tests.every((test) => test(cell)) !== negate);
      isNegated = false;
    }
  }
  const filled = sides.filter((tests) => tests.length);
  const passes = (cell) => !filled.length || filled.some((tests) => tests.every((test) => test(cell)));
  if (!complaints.size && !cells.some(passes)) complain("No cell matches all of this at once. For either of two terms, put or between them.");
  return { passes, complaints: [...complaints] };
}
