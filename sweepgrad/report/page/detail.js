// All that is known of one cell: under the map once it is chosen, and in an opened row of the table.

const MOST_DETAILS = 2; // One row of cards, so that the curves stay near the map.

function metricsText(cell) {
  const lines = sweep.metrics.map((name, place) => {
    const change = metricChange(cell, place);
    const against = change == null ? "" : ` (${signed(change)} against the ${changedFrom(cell)})`;
    return finalMetric(cell, place) && `${metricName(name)} ${finalMetric(cell, place)}${against}`;
  });
  return [...lines, cell.loss != null && `training loss ${figure(cell.loss)}`].filter(Boolean).join(", ");
}

function logLinks(cell) {
  return cell.logs.length && joined(cell.logs.map((name) => fileLink(`cells/${cell.id}/${name}`, name)), ", ");
}

function costText(cell) {
  return [
    cell.hardware && `on ${cell.hardware}`,
    cell.samples_per_second && `${figure(cell.samples_per_second, 3)} samples/s${cell.caveat ? ` (not representative: ${cell.caveat})` : ""}`,
    memory(cell.peak_memory_bytes),
    cell.syncs_per_step != null && `syncs per step: ${figure(cell.syncs_per_step, 3)}`,
  ].filter(Boolean).join(", ");
}

// `where` is the part of the page that it is drawn in.
function detail(cell, where) {
  const { error } = cell;
  return facts([
    ...cell.causes.flatMap((cause) => [["Cause", [badge(cause.kind, `${cause.id} (${sweep.kinds[cause.kind]})`), ` ${cause.evidence}`]], ["Fix", cause.fix], ["Line", sourceLines(cause.lines)]]),
    ["Warning", cell.faults.length && el("b", {}, `⚠ ${faultText(cell)}`)],
    ["Diverged", cell.divergence && el("b", {}, cell.divergence)],
    ["Why", cell.reason],
    ["Error", error && el("code", {}, error.rank == null ? "" : `rank ${error.rank}: `, error.exception)],
    ["Log", error && [fileLink(error.log), folded("Traceback", error.traceback, `${where} ${cell.id}`)]],
    ["Measured", measuredText(cell)],
    ["Checks", appliedChecks(cell).length && appliedChecks(cell).map(checkLine)],
    ["Final", metricsText(cell)],
    ["Reference", !cell.isOwnReference && referenceTag(referenceOf(cell)) && `${referenceTag(referenceOf(cell))}: ${referenceOf(cell).label}`],
    ["Baseline", cell.baseline === cell.id ? "this cell" : cellById.get(cell.baseline)?.label],
    ["Cost", costText(cell)],
    ...cell.unjudged.map((text) => ["Not judged", text]),
    ...cell.notes.map((text) => ["Note", text]),
    ["Folder", cell.verdict !== "skipped" && el("code", {}, `cells/${cell.id}`)],
    ["Logs", logLinks(cell)],
    ["Ran with", cell.provenance && joined(cell.provenance.split("\n"), ", ")],
    ["Rerun", commandBox(cell.command)],
  ]);
}

function drawChosen() {
  const latest = [...view.chosen].reverse().slice(0, MOST_DETAILS);
  const others = [...view.chosen].filter((cell) => !latest.includes(cell));
  fill(byId("chosen"),
    latest.map((cell) => el("article", { class: `card finding ${cell.look}` },
      el("div", { class: "title" },
        el("h3", {}, cell.label),
        badge(cell.state),
        cell.divergence && badge("diverged"),
        el("button", { onclick: () => toggleChoice([cell]) }, "Remove")),
      detail(cell, "chosen"))),
    others.length && el("p", { class: "note" }, `Also chosen: ${countOf(others)}. Any row of the table opens to the same details.`));
}
