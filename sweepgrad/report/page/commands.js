// Each cell that was held against another command, beside that command.

function besideTheOther({ label, lines, matching }) {
  const head = el("tr", {}, ["", "this command", "the other command", ""].map((text) => el("th", {}, text)));
  const side = (value, site) => el("td", {}, value, site && el("div", {}, el("code", {}, site)));
  const row = (line) =>
    el("tr", { class: line.answer }, el("th", {}, line.name), side(line.value, line.site), side(line.other_value, line.other_site), el("td", {}, line.mark));
  return el(
    "div",
    { class: "card" },
    label && el("p", {}, el("b", {}, label)),
    el("table", { class: "plain" }, el("thead", {}, head), el("tbody", {}, lines.map(row))),
    matching && folded("Parameters that have other names there", matching, `matching ${label}`),
  );
}

function drawCommands() {
  const heading = el("div", { class: "heading" }, el("h2", {}, "Side by side"), el("p", {}, "In the order in which an update meets them."));
  fill(byId("reference"), "the other command");
  fill(byId("commands"), heading, sweep.side_by_side.map(besideTheOther));
}
