// What the reader has filtered, chosen, sorted and zoomed. It lives in the address, and all is drawn from it.

const view = { shown: cells };
const parts = new Map();
const listeners = [];

const inAddress = (name) => new URLSearchParams(location.hash.slice(1)).get(name) ?? "";
const written = (name) => parts.get(name).write(view[name]);

// Declares `view[name]`. `read` takes any text at all, and gives the first value for "". `write` gives "" for that.
// It goes back to its first value when one of the parts in `until` changes.
function remember(name, part) {
  parts.set(name, part);
  view[name] = part.read(inAddress(name));
}

function oneOf(options, first = options[0]) {
  return { read: (text) => (options.includes(text) ? text : first), write: (value) => (value === first ? "" : value) };
}

const SOME_CELLS = {
  read: (text) => new Set(text.split(",").map((id) => cellById.get(id)).filter(Boolean)),
  write: (some) => [...some].map((cell) => cell.id).join(),
};

// Calls `draw` now, and whenever one of these parts has changed.
function follow(names, draw) {
  let drawn;
  function listener() {
    const state = JSON.stringify(names.map(written));
    if (state !== drawn) draw();
    drawn = state;
  }
  listeners.push(listener);
  listener();
}

function redraw() {
  inPlace(() => listeners.forEach((listener) => listener()));
}

// With `amend`, Back does not stop at the view before this one.
function writeAddress(amend) {
  const pairs = [...parts.keys()].map((name) => [name, written(name)]).filter(([, text]) => text);
  const query = String(new URLSearchParams(pairs)).replace(/%(2C|2F|3D|3A)/g, decodeURIComponent);
  if (query === location.hash.slice(1)) return;
  noteAddress(amend ? "replaceState" : "pushState", location.href.split("#")[0] + (query && `#${query}`));
}

function set(values, amend = false) {
  for (const [name, part] of parts) {
    if (part.until?.some((other) => other in values)) view[name] = part.read("");
  }
  Object.assign(view, values);
  writeAddress(amend);
}

function change(values, amend = false) {
  set(values, amend);
  redraw();
}

addEventListener("popstate", () => {
  for (const [name, part] of parts) view[name] = part.read(inAddress(name));
  redraw();
  showWhatWasShared();
});

// A select that shows a part of the view.
function picker(select, name) {
  select.onchange = () => change({ [name]: select.value });
  follow([name], () => (select.value = view[name]));
  return select;
}

// A copy of the set without these items if it has them all, and else with them.
function toggled(set, some) {
  const [copy, all] = [new Set(set), some.every((item) => set.has(item))];
  for (const item of some) copy[all ? "delete" : "add"](item);
  return copy;
}

remember("chosen", SOME_CELLS);
const toggleChoice = (some) => change({ chosen: toggled(view.chosen, some) });
const chooseOnly = (some) => change({ chosen: new Set(some) });
