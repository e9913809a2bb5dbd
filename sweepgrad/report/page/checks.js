// The checks behind a verdict: what each asks, and how it was answered.

const CHECK_STATES = { differs: "bug", unknown: "inconclusive", agrees: "equivalent" };
const checkTitle = (name) => sweep.checks[name]?.[0] ?? name;

// Those that apply to the cell, the failed ones first.
const appliedChecks = (cell) => Object.keys(CHECK_STATES).flatMap((answer) => cell.checks.filter((check) => check.answer === answer));

function checkRow({ name, answer, error, limit, detail }) {
  return el("tr", {},
    el("td", {}, badge(CHECK_STATES[answer], sweep.answers[answer])),
    el("th", { title: `${name} in results.json` }, checkTitle(name)),
    el("td", {}, sweep.checks[name]?.[1], detail && el("small", {}, detail)),
    [error, limit].map((value) => el("td", { class: "right" }, figure(value, 2))));
}

function drawChecks(cell) {
  const head = el("tr", {}, ["", "check", "what it asks, and what was compared"].map((text) => el("th", {}, text)),
    ["error", "limit"].map((text) => el("th", { class: "right" }, text)));
  const idle = cell.checks.filter((check) => check.answer === "does not apply").map(({ name, detail }) => checkTitle(name) + (detail ? ` (${detail})` : ""));
  fill(byId("checks"),
    el("div", { class: "heading" }, el("h2", {}, "Checks"), el("p", {}, "An error is a relative distance: 0.5 is 50% off. One above its limit fails the check.")),
    el("div", { class: "card" },
      el("table", { class: "plain" }, el("thead", {}, head), el("tbody", {}, appliedChecks(cell).map(checkRow))),
      idle.length && el("p", { class: "note" }, `Not needed here: ${idle.join(", ")}.`)));
}

function checkLine({ name, answer, error, limit, detail }) {
  const figures = error != null && limit != null && `error ${figure(error, 2)}, limit ${figure(limit, 2)}`;
  const more = [figures, detail].filter(Boolean).join("; ");
  return el("div", { title: sweep.checks[name]?.[1] }, `${checkTitle(name)}: ${sweep.answers[answer]}${more ? ` (${more})` : ""}`);
}

// What the table's error and limit are of.
function measuredText(cell) {
  const sentences = [];
  if (cell.grad_error != null && cell.tolerance != null) {
    const check = cell.checks.find(({ error }) => error === cell.grad_error);
    const subject = check ? `The check of the ${checkTitle(check.name)}` : "The check that decided the verdict";
    sentences.push(`${subject} found a relative error of ${figure(cell.grad_error, 2)}. More than ${figure(cell.tolerance, 2)} counts as a difference.`);
  }
  if (cell.first_step != null) sentences.push(`The first difference was in update ${cell.first_step}.`);
  if (cell.precision_error != null) sentences.push(`Low precision alone moves the gradient by ${figure(cell.precision_error, 2)}.`);
  return sentences.join(" ");
}
