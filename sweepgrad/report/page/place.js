// Keeps the reader's place while the page is redrawn: what they touched stays where it is, and keeps the focus.

let touched = null;
for (const type of ["pointerdown", "keydown"]) {
  addEventListener(type, ({ target }) => (touched = target.closest?.(".plot, section")), true);
}

const controlsIn = (element) => [...element.querySelectorAll("a, button, input, select, summary")];

function inPlace(draw) {
  const before = touched?.getBoundingClientRect();
  const focused = document.activeElement;
  const home = focused.parentElement?.closest("[id]");
  const position = home ? controlsIn(home).indexOf(focused) : -1;
  draw();
  if (!focused.isConnected && position >= 0) controlsIn(home)[position]?.focus({ preventScroll: true });
  const wasInSight = before && before.bottom > 0 && before.top < innerHeight;
  if (wasInSight) scrollBy(0, touched.getBoundingClientRect().top - before.top);
}

// What an address is about: the first of these that it has a part for.
const SUBJECTS = [
  [/^open$/, "tr.cell:has(+ tr.open)"],
  [/^(left|right|x$|smoothing|seeds$)/, "#curves-section"],
  [/^(errors|costs)_/, "#scatters"],
  [/^(sort|rows)$/, "#cells-section"],
  [/^seeds_/, "#seed-groups"],
  [/^(chosen|filter|verdicts|across)$/, "#map-section"],
];

// For an address that was typed or followed. After a reload or Back, the browser knows where the reader was.
function showWhatWasShared() {
  if (history.state) return;
  const names = [...new URLSearchParams(location.hash.slice(1)).keys()];
  const subjects = SUBJECTS.filter(([part]) => names.some((name) => part.test(name)));
  touched = subjects.map(([, selector]) => document.querySelector(selector)).find((element) => element?.offsetHeight);
  touched?.scrollIntoView();
  noteAddress("replaceState", location.href);
}

function noteAddress(how, address) {
  try {
    history[how]({ visited: true }, "", address);
  } catch {
    // A page in a sandboxed frame has no address of its own. It works all the same.
  }
}
