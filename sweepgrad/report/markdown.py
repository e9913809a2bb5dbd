"""summary.md: a sweep in a few paragraphs, to paste in public. It names no folder of the user's."""

import re

from sweepgrad.report import findings
from sweepgrad.report.findings import Finding
from sweepgrad.report.formats import metric, number
from sweepgrad.results import Results
from sweepgrad.spec.values import counted

MOST_FINDINGS, MOST_REMARKS, MOST_ROWS = 8, 3, 12
LONGEST_TEXT, LONGEST_COMMAND = 400, 1200
FOLDERS = re.compile(r"(?<![\w./<)-])(?<!:(?=//))~?/+(?:[^\s/'\"<>,=]+/)+")
SWEEP_FOLDER = re.compile(r" (?:'hydra\.(?:sweep|run)\.dir=[^']*'|hydra\.(?:sweep|run)\.dir=\S*)")
# An underscore inside a word is no emphasis, and the names of keys and causes are full of them.
MARKUP = re.compile(r"[\\`*\[\]<>&~|$#!]|(?<![^\W_])_|_(?![^\W_])|^[-+=]|(?<=^\d)[.)]")
MENTION = re.compile(r"(\S*(?:@\w|://|www\.)\S*)")


def render(results: Results) -> str:
    found, remarks = findings.findings(results), findings.remarks(results)
    command = _plain(SWEEP_FOLDER.sub("", results.command), LONGEST_COMMAND)
    blocks = [
        f"### sweepgrad: {findings.tally(results)}",
        f"    {command}",
        _prose(findings.setting(results), LONGEST_COMMAND),
    ]
    for finding in found[:MOST_FINDINGS]:
        blocks += _finding(finding)
    if rest := found[MOST_FINDINGS:]:
        titles = ", ".join(dict.fromkeys(_code(finding.title) for finding in rest))
        blocks.append(f"{len(rest)} more in report.html: {titles}.")
    if all(cell.verdict == "equivalent" for cell in results.cells):
        blocks.append("No difference was found: every cell is equivalent.")
    if len(results.cells) <= MOST_ROWS:
        blocks.append(_table(results))
    notes = [f"- {_prose(text)} ({counted(count, 'cell')})" for text, count in remarks[:MOST_REMARKS]]
    if len(remarks) > MOST_REMARKS:
        notes.append(f"- {len(remarks) - MOST_REMARKS} more notes are in report.html.")
    blocks += ["\n".join(notes), _prose(findings.fastest(results) or "")]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _finding(finding: Finding) -> list[str]:
    heading = f"**{_prose(finding.title)}**" + (f" ({finding.kind})" if finding.kind else "")
    evidence = _code(finding.evidence) if finding.verdict == "failed" else _prose(finding.evidence)
    points = [f"- {'Evidence' if finding.kind else 'Why'}: {evidence}"]
    points += [
        f"- {label}: {_prose(text)}" for label, text in (("Effect", finding.effect), ("Fix", finding.fix)) if text
    ]
    labelled = zip(("Line", "Calls"), finding.lines, strict=False)
    points += [f"- {label}: {_code(line.site)} {_code(line.text)}" for label, line in labelled]
    return [f"{heading}, {counted(len(finding.cells), 'cell')}: {_code(finding.where)}", "\n".join(points)]


def _table(results: Results) -> str:
    names = findings.metric_names(results)[:2]
    titles = ["cell", "verdict", "gradient error", "tolerance", *(f"final {_prose(name, 40)}" for name in names)]
    rows = [titles, ["---"] * 2 + ["--:"] * (len(titles) - 2)]
    for cell in findings.unique(results.references + results.cells):
        verdict: str = cell.verdict or "not finished"
        if cell.causes:
            verdict += ": " + ", ".join(cause.id for cause in cell.causes)
        label = _code(cell.label, 160).replace("|", "\\|")
        if cell.is_reference and any(cell.id == asked.id for asked in results.cells):
            label += " (reference)"
        figures = [
            number(cell.grad_error, 2),
            number(cell.tolerance, 2),
            *(metric(cell.metrics, name) for name in names),
        ]
        rows.append([label, verdict, *figures])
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
