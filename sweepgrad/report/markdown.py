"""summary.md: a sweep in a few paragraphs, to paste in public. It names no folder of the user's."""

import re
from dataclasses import replace

from sweepgrad.analysis.tuning import saved
from sweepgrad.folder.store import Store
from sweepgrad.report import findings, search, speed, table, tuning, two_commands, words
from sweepgrad.report.answer import answer
from sweepgrad.report.columns import Texts
from sweepgrad.report.findings import SweepFinding
from sweepgrad.report.formats import change, metric, number
from sweepgrad.results import CellResult, SweepResult, unique
from sweepgrad.spec.values import counted

MOST_FINDINGS, MOST_REMARKS, MOST_ROWS, MOST_METRICS = 8, 3, 12, 8
LONGEST_TITLE, LONGEST_LABEL, LONGEST_TEXT, LONGEST_COMMAND = 50, 160, 400, 1200  # characters
FOLDERS = re.compile(r"(?<![\w./<)-])(?<!:(?=//))~?/+(?:[^\s/'\"<>,=]+/)+")
SWEEP_FOLDER = re.compile(r" (?:'hydra\.(?:sweep|run)\.dir=[^']*'|hydra\.(?:sweep|run)\.dir=\S*)")
# An underscore inside a word is no emphasis, and the names of keys and causes are full of them.
MARKUP = re.compile(r"[\\`*\[\]<>&~|$#!]|(?<![^\W_])_|_(?![^\W_])|^[-+=]|(?<=^\d)[.)]")
MENTION = re.compile(r"(\S*(?:@\w|://|www\.)\S*)")


def render(results: SweepResult) -> str:
    found = findings.findings(results)
    command = _plain(SWEEP_FOLDER.sub("", results.command), LONGEST_COMMAND)
    tuned = saved(Store(results.dir), results)
    answers = tuning.sentences(tuned) if tuned else answer(results)
    question = tuning.QUESTION if tuned else results.question
    blocks = [
        f"### sweepgrad: {tuning.tally(tuned) if tuned else findings.tally(results)}",
        f"    {command}",
        _prose(findings.setting(results), LONGEST_COMMAND),
        _software(results),
        f"**{_prose(question)}**" if question else "",
        "\n".join(f"- {_prose(text, LONGEST_COMMAND)}" for text in answers),
        _prose(results.see_also or ""),
    ]
    blocks += map(_side_by_side, two_commands.held_against(results)[: two_commands.MOST_TABLES])
    for finding in found[:MOST_FINDINGS]:
        blocks += _finding(finding)
    if rest := found[MOST_FINDINGS:]:
        titles = ", ".join(dict.fromkeys(_code(finding.title) for finding in rest))
        blocks.append(f"{len(rest)} more in report.html: {titles}.")
    if all(cell.verdict == "equivalent" for cell in results.cells) and not tuned:
        blocks.append("No difference was found: every cell is equivalent.")
    if tuned:
        layouts = tuning.layouts(tuned)
        blocks += [_table([_escaped(column) for column in layouts.columns]), _prose(" ".join(layouts.footnotes()))]
    elif len(results.cells) <= MOST_ROWS:
        blocks += _cells(results)
    blocks.append(_notes(findings.remarks(results)))
    if groups := table.of_seeds(results):
        blocks += _seeds(groups)
    best = None if results.question else search.best(results)  # It is then part of the answer.
    fastest = None if tuned else speed.fastest(results)
    blocks += [
        _prose(text, LONGEST_COMMAND) for text in (best, fastest, two_commands.not_held_against(results.cells)) if text
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _software(results: SweepResult) -> str:
    """The rest of the provenance names hosts, branches and files, which are not for the public."""
    names = ("sweepgrad", "torch", "cuda", "python")
    return _prose(", ".join(f"{name} {version}" for name in names if (version := results.provenance.get(name))))


def _notes(remarks: list[tuple[str, int]]) -> str:
    notes = [f"- {_prose(text)} ({counted(count, 'cell')})" for text, count in remarks[:MOST_REMARKS]]
    if len(remarks) > MOST_REMARKS:
        notes.append(f"- {len(remarks) - MOST_REMARKS} more notes are in report.html.")
    return "\n".join(notes)


def _finding(finding: SweepFinding) -> list[str]:
    heading = f"**{_prose(finding.title)}**" + (f" ({words.KINDS[finding.kind]})" if finding.kind else "")
    evidence = _code(finding.evidence) if finding.verdict == "failed" else _prose(finding.evidence)
    points = [f"- {'Evidence' if finding.kind else 'Why'}: {evidence}"]
    points += [
        f"- {label}: {_prose(text)}" for label, text in (("Effect", finding.effect), ("Fix", finding.fix)) if text
    ]
    labelled = zip(("Line", "Calls"), finding.lines, strict=False)
    points += [f"- {label}: {_code(line.site)} {_code(line.text)}" for label, line in labelled]
    return [f"{heading}, {finding.count}: {_code(finding.where)}", "\n".join(points)]


def _side_by_side(cell: CellResult) -> str:
    return _table([_escaped(column) for column in two_commands.columns(cell)])


def _cells(results: SweepResult) -> list[str]:
    cells = unique(results.references + results.cells)
    serving = {cell.reference for cell in results.cells if not cell.is_reference} & {cell.id for cell in results.cells}
    labels = [_in_a_table(c.label) + (" (reference)" if c.id in serving else "") for c in cells]
    verdicts = list(map(_verdict, cells))
    figures = [
        Texts("error", [number(cell.grad_error, 2) for cell in cells], footnote=words.legend("grad_error", cells)),
        Texts("limit", [number(cell.tolerance, 2) for cell in cells]),
    ]
    for name in findings.metrics_in_a_table(results)[:MOST_METRICS]:
        changes = [change(cell.metric_changes.get(name) if cell.baseline else None) for cell in cells]
        figures.append(Texts(f"{words.metric_kind(results)} {name}", [metric(cell.metrics, name) for cell in cells]))
        figures.append(Texts(f"Δ {name}", changes, footnote=words.CHANGE))
    shown = table.Table([column for column in figures if any(column.texts)])
    named = [Texts("cell", labels, right=False), Texts("verdict", verdicts, right=False)]
    return [_table(named + [_escaped(column) for column in shown.columns]), _prose(" ".join(shown.footnotes()))]


def _verdict(cell: CellResult) -> str:
    if cell.causes:
        return table.with_divergence(f"{cell.verdict}: {', '.join(cause.id for cause in cell.causes)}", cell)
    return table.outcome(cell, {}) if cell.verdict else table.with_divergence("not finished", cell)


def _seeds(groups: table.Table) -> list[str]:
    shown = [replace(column, texts=column.texts[:MOST_ROWS]) for column in groups.columns]
    more = "More settings are in results.json." if groups.columns[0].texts[MOST_ROWS:] else ""
    return [f"**{groups.title}**", _table([_escaped(column) for column in shown]), more]


def _escaped(column: Texts) -> Texts:
    """Figures are sweepgrad's own text, while titles and the values of keys may be the user's."""
    texts = column.texts if column.right else [text and _in_a_table(text) for text in column.texts]
    return replace(column, title=_prose(column.title, LONGEST_TITLE), texts=texts)


def _in_a_table(text: str) -> str:
    return _code(text, LONGEST_LABEL).replace("|", "\\|")


def _table(columns: list[Texts]) -> str:
    rows = zip(*([column.title, "--:" if column.right else "---", *column.texts] for column in columns), strict=True)
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _plain(text: str, longest: int) -> str:
    """One line, with each absolute path cut down to its last name."""
    line = "".join(character if character.isprintable() else "?" for character in " ".join(text.split()))
    line = FOLDERS.sub(".../", line)
    return line if len(line) <= longest else line[: longest - 3] + "..."


def _prose(text: str, longest: int = LONGEST_TEXT) -> str:
    """No backslash keeps a forum from linking an address or calling up an @name, so those are set as code."""
    parts = MENTION.split(_plain(text, longest))
    return "".join(
        _code(part).replace("|", "\\|") if place % 2 else MARKUP.sub(r"\\\g<0>", part)
        for place, part in enumerate(parts)
    )


def _code(text: str, longest: int = LONGEST_TEXT) -> str:
    line = _plain(text, longest)
    ticks = max(map(len, re.findall("`+", line)), default=0)
    fence, space = "`" * (ticks + 1), " " if ticks else ""
    return f"{fence}{space}{line}{space}{fence}"
