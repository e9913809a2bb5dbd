// What the words in the filter mean. A cell must match each term, on one side of an `or`.

// Letter case, quotes and spaces around = and , make no difference, in what is typed or in a cell's values.
const tight = (text) => text.toLowerCase().replace(/\s+/g, " ").replace(/ ?(!?=|,) ?/g, "$1");
const unquoted = (text) => text.replace(/["'\\]/g, "");
const QUOTED = /"(?:\\.|[^"\\])*"|'[^']*'/.source;
const WORD = new RegExp(`(?:${QUOTED}|\\S)+`, "g");
const TERM = new RegExp(`(?:${QUOTED}|[^,]|,(?![^,="']+=))+`, "g"); // A comma ends it if a key follows.
const VALUE = new RegExp(`(?:${QUOTED}|\\[[^\\]]*\\]|\\{[^}]*\\}|[^,])+`, "g");
const SPELLINGS = new Map([["none", "null"]]);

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
  ["verdict", (cell) => [STATES[cell.state].word, cell.state === "unreferenced" ? "inconclusive" : cell.state, ...(cell.isReference ? ["reference"] : [])]],
  ["id", (cell) => [cell.id]],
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

function termTest(term, complain) {
  const [, key, not, typed] = term.match(/^\+*([^="']+?)(!?)=+(.*)$/) ?? [];
  if (!key) return textTest(anyText, term);
  const names = keysCalled(key);
  if (!RESULT_KEYS.has(key) && names.length !== 1) {
    const others = [...sweep.keys.map(({ name }) => name), ...RESULT_KEYS.keys()];
    complain(names.length ? `${key} could be any of: ${listed(names)}.` : `There is no key ${shortened(key, 40)}. Try: ${listed(others)}.`);
    return () => false;
  }
  if (!typed) return () => true; // Its value is still being typed.
  const test = RESULT_KEYS.has(key) ? textTest(RESULT_KEYS.get(key), typed) : settingTest(names[0], typed, complain);
  if (RESULT_KEYS.has(key) && !cells.some(test)) complain(`No cell has ${key}=${shortened(typed, 40)}.`);
  return not ? (cell) => !test(cell) : test;
}

function parseFilter(text) {
  const [sides, complaints] = [[[]], new Set()];
  for (const word of tight(text).match(WORD) ?? []) {
    if (word === "or") sides.push([]);
    else sides.at(-1).push(...(word.match(TERM) ?? []).filter((term) => /[^,"']/.test(term)));
  }
  const tests = sides.filter((terms) => terms.length).map((terms) => terms.map((term) => termTest(term, (said) => complaints.add(said))));
  return { passes: (cell) => !tests.length || tests.some((side) => side.every((test) => test(cell))), complaints: [...complaints] };
}
