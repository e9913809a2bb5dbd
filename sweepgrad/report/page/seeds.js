// Each setting's mean over its seeds.

const seedGroups = sweep.seed_groups.map((group) => ({ ...group, cells: cellsOf(group.cells) }));

function standing({ label }) {
  if (label === sweep.best?.label) return "★ best";
  return sweep.best?.tied_with.includes(label) ? "within the noise of the best" : null;
}

// The mean of each seed's difference from the baseline. Null for the baseline itself.
function meanChange(group, place) {
  const changes = group.cells.filter((cell) => cell.baseline).map((cell) => metricChange(cell, place)).filter((change) => change != null);
  return changes.length ? changes.reduce((sum, change) => sum + change) / changes.length : null;
}

function spreadColumn(name, place) {
  function show(group) {
    const { mean, std, seeds } = group;
    if (mean[place] == null) return seeds.length ? "nan" : "";
    const change = meanChange(group, place);
    return [
      figure(mean[place]) + (std[place] == null ? "" : ` ± ${figure(std[place], 2)}`),
      change != null && el("small", { title: "against the baseline" }, signed(change)),
    ];
  }
  return { name: `eval/${name}`, title: metricName(name), value: ({ mean }) => mean[place], show, right: true };
}

const seedColumns = [
  ...sweep.keys.flatMap(({ name }, key) => (name === "seed" ? [] : keyColumn(key, (group) => group.cells[0]))),
  {
    name: "verdict",
    title: "verdict",
    value: (group) => group.cells.map((cell) => cell.outcome).sort().join(),
    show: (group) => [...groupBy(group.cells, outcomeText).values()].map(([cell]) => verdictBadges(cell)),
  },
  {
    name: "seeds",
    title: "seeds",
    value: ({ seeds }) => seeds.length,
    show: ({ seeds, cells }) => el("span", { title: seeds.join(", ") }, seeds.length < cells.length ? `${seeds.length} of ${cells.length}` : String(seeds.length)),
    right: true,
  },
  ...sweep.metrics.map(spreadColumn),
  ...(sweep.best ? [{ name: "best", title: `by ${sweep.best.metric}`, value: standing, show: (group) => el("b", {}, standing(group)) }] : []),
];

function startSeeds() {
  const [table, note] = [el("table", { id: "seeds", class: "rows" }), el("p", { class: "note" })];
  fill(byId("seed-groups"),
    el("div", { class: "heading" }, el("h2", {}, "Mean over seeds"), el("p", {}, "Cells that differ only in their seed, as mean ± standard deviation of all that finished.",
      baselines.size && " The small figure is the mean change from the baseline.")),
    el("div", { class: "card flush" }, table),
    note);
  const bestFirst = sweep.best ? `${sweep.best.direction === "max" ? "-" : ""}eval/${sweep.best.metric}` : "";
  rememberTable("seeds_sort", "seeds_rows", seedColumns, bestFirst);
  const row = (group, tds) => el("tr", { class: "setting" }, el("td", {}, chooser(group.cells, "Choose these cells")), tds);
  return () => {
    const shown = new Set(view.shown);
    const some = seedGroups.filter((group) => group.cells.some((cell) => shown.has(cell)));
    drawRows({ table, note, sort: "seeds_sort", rows: "seeds_rows", columns: seedColumns, row, count: (groups) => counted(groups.length, "setting") }, some);
  };
}
