// The bar that stays on top: the filter, the verdict buttons, and how many cells pass and are chosen.

const hasState = (cell, state) => cell.asked && (state === "diverged" ? Boolean(cell.divergence) : cell.state === state);

remember("filter", { read: (text) => text.slice(0, byId("search").maxLength), write: (text) => text });
remember("verdicts", {
  read: (text) => new Set(text.split(",").filter((state) => cells.some((cell) => hasState(cell, state)))),
  write: (states) => [...states].join(),
});
const FILTERS = ["filter", "verdicts"];
const SELECTION = [...FILTERS, "chosen"];

function startBar() {
  const search = byId("search");
  const having = (state) => cells.filter((cell) => hasState(cell, state));
  const buttons = Object.keys(STATES).filter((state) => having(state).length).map((state) => {
    const onclick = () => change({ verdicts: toggled(view.verdicts, [state]) });
    const text = `${STATES[state].sign} ${STATES[state].word} · ${figure(having(state).length)}`;
    return el("button", { class: `badge ${state}`, "data-state": state, title: "Show only these cells", onclick }, text);
  });
  fill(byId("verdicts"), buttons);

  const [example] = sweep.keys;
  search.placeholder = `Filter, as in: ${shortened(`${example.name}=${example.values[0]}`, 40)}`;
  let typing;
  let typedAt; // the address that the last keystroke left: all that is typed in one go is one step of Back
  search.oninput = () => {
    set({ filter: search.value }, typedAt === location.href && location.hash !== "");
    typedAt = location.href;
    document.body.setAttribute("aria-busy", true);
    clearTimeout(typing);
    typing = setTimeout(redraw, 150);
  };
  search.onchange = () => (typedAt = null);
  byId("reset").onclick = () => change({ filter: "", verdicts: new Set() });
  byId("clear").onclick = () => chooseOnly([]);

  follow(FILTERS, () => {
    const { passes, complaints } = parseFilter(view.filter);
    view.shown = cells.filter((cell) => (!view.verdicts.size || [...view.verdicts].some((state) => hasState(cell, state))) && passes(cell));
    if (search.value !== view.filter) search.value = view.filter;
    fill(byId("filter-note"), complaints.slice(0, 3).join(" "));
    for (const button of buttons) button.setAttribute("aria-pressed", view.verdicts.has(button.dataset.state));
  });
  follow(SELECTION, () => {
    const filtered = view.filter.trim() !== "" || view.verdicts.size > 0;
    const added = view.shown.filter((cell) => !cell.asked);
    const matching = `${figure(view.shown.length - added.length)} of ${countOf(askedCells)}${added.length ? ` and ${countOf(added)}` : ""}`;
    fill(byId("count"), [filtered && matching, view.chosen.size && `${countOf([...view.chosen])} chosen`].filter(Boolean).join(", "));
    byId("reset").hidden = !filtered;
    byId("clear").hidden = !view.chosen.size;
  });
  // The tables' headings come to rest under the bar, however many lines it has.
  new ResizeObserver(() => document.body.style.setProperty("--bar", `${byId("bar").offsetHeight - 1}px`)).observe(byId("bar"));
}
