// What the reader has filtered and chosen. Every view is drawn from this.

const view = { words: [], states: new Set(), chosen: new Set(), shown: cells, listeners: [] };

// `key=a,b` matches a key's whole value, since world_size=1 must not find 16. Any other word matches anywhere.
function matcher(word) {
  const key = sweep.keys.findIndex(({ name }) => word.startsWith(`${name.toLowerCase()}=`));
  if (key >= 0) {
    const wanted = word.slice(sweep.keys[key].name.length + 1);
    const known = sweep.keys[key].values.map((value) => value.toLowerCase());
    const exact = [wanted, ...wanted.split(",")].filter((value) => known.includes(value));
    return (cell) => (exact.length ? exact.includes(known[cell.at[key]]) : known[cell.at[key]].startsWith(wanted));
  }
  const text = word.replace(/^(verdict|cause)=/, "");
  return (cell) => {
    const causes = cell.causes.map((cause) => `${cause.id} ${cause.kind}`);
    const words = [cell.id, ...cell.values, STATES[cell.state].word, outcomeText(cell), ...causes, cell.error?.exception];
    return words.join(" ").toLowerCase().includes(text);
  };
}

function changed() {
  const tests = view.words.map(matcher);
  view.shown = cells.filter((cell) => (!view.states.size || view.states.has(cell.state)) && tests.every((test) => test(cell)));
  for (const listener of view.listeners) listener();
}

function toggleChoice(some) {
  const all = some.every((cell) => view.chosen.has(cell));
  for (const cell of some) view.chosen[all ? "delete" : "add"](cell);
  changed();
}

function chooseOnly(some) {
  view.chosen = new Set(some);
  changed();
}

function startBar() {
  const asked = cells.filter((cell) => cell.asked);
  const groups = groupBy(asked, (cell) => cell.state);
  const buttons = Object.keys(STATES).filter((state) => groups.has(state)).map((state) => {
    const onclick = () => {
      if (!view.states.delete(state)) view.states.add(state);
      changed();
    };
    const text = `${STATES[state].sign} ${STATES[state].word} · ${figure(groups.get(state).length)}`;
    return el("button", { class: `badge ${state}`, "data-state": state, title: "Show only these cells", onclick }, text);
  });
  fill(byId("verdicts"), buttons);

  const [example] = sweep.keys;
  byId("search").placeholder = `Filter, as in: ${shortened(`${example.name}=${example.values[0]}`, 40)}`;
  let typing;
  byId("search").oninput = () => {
    clearTimeout(typing);
    view.words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
    typing = setTimeout(changed, 150);
  };
  byId("reset").onclick = () => {
    byId("search").value = "";
    Object.assign(view, { words: [], states: new Set() });
    changed();
  };
  byId("clear").onclick = () => chooseOnly([]);

  view.listeners.push(() => {
    const filtered = view.words.length + view.states.size > 0;
    for (const button of buttons) button.setAttribute("aria-pressed", view.states.has(button.dataset.state));
    const matching = `${figure(view.shown.filter((cell) => cell.asked).length)} of ${counted(asked.length, "cell")}`;
    fill(byId("count"), [filtered && matching, view.chosen.size && `${figure(view.chosen.size)} chosen`].filter(Boolean).join(", "));
    byId("reset").hidden = !filtered;
    byId("clear").hidden = !view.chosen.size;
  });
}
