"""summary.md: a sweep in a few paragraphs, to paste in public. It names no folder of the user's."""

import re

from sweepgrad.folder.files import Json
from sweepgrad.report import findings
from sweepgrad.report.findings import Finding, number

MOST_FINDINGS, MOST_REMARKS, MOST_ROWS = 8, 3, 12
LONGEST_TEXT, LONGEST_COMMAND = 400, 1200
FOLDERS = re.compile(r"(?<![\w./<)-])(?<!:(?=//))~?/+(?:[^\s/'\"<>,=]+/)+")
SWEEP_FOLDER = re.compile(r" (?:'hydra\.(?:sweep|run)\.dir=[^']*'|hydra\.(?:sweep|run)\.dir=\S*)")
# An underscore inside a word is no emphasis, and the names of keys and causes are full of them.
MARKUP = re.compile(r"[\\`*\[\]<>&~|$#!]|(?<![^\W_])_|_(?![^\W_])|^[-+=]|(?<=^\d)[.)]")
MENTION = re.compile(r"(\S*(?:@\w|://|www\.)\S*)")


def render(document: Json) -> str:
    found, remarks = findings.findings(document), findings.remarks(document)
    command = _plain(SWEEP_FOLDER.sub("", document["command"]), LONGEST_COMMAND)
    blocks = [f"### sweepgrad: {findings.tally(document)}", f"    {command}", findings.setting(document) or ""]
    for finding in found[:MOST_FINDINGS]:
        blocks += _finding(finding)
    if rest := found[MOST_FINDINGS:]:
        titles = ", ".join(dict.fromkeys(_code(finding.title) for finding in rest))
        blocks.append(f"{len(rest)} more in report.html: {titles}.")
    if all(cell["verdict"] == "equivalent" for cell in document["cells"]):
        blocks.append("No difference was found: every cell is equivalent.")
    if len(document["cells"]) <= MOST_ROWS:
        blocks.append(_table(document))
    notes = [f"- {_prose(text)} ({_cells(count)})" for text, count in remarks[:MOST_REMARKS]]
    if len(remarks) > MOST_REMARKS:
        notes.append(f"- {len(remarks) - MOST_REMARKS} more notes are in report.html.")
    blocks += ["\n".join(notes), _prose(findings.fastest(document) or "")]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _finding(finding: Finding) -> list[str]:
    heading = f"**{_prose(finding.title)}**" + f" ({finding.kind})" * bool(finding.kind)
    evidence = _code(finding.evidence) if finding.verdict == "failed" else _prose(finding.evidence)
    points = [f"- {'Evidence' if finding.kind else 'Why'}: {evidence}"]
    points += [
        f"- {label}: {_prose(text)}" for label, text in (("Effect", finding.effect), ("Fix", finding.fix)) if text
    ]
    return [f"{heading}, {_cells(len(finding.cells))}: {_code(finding.where)}", "\n".join(points)]


def _table(document: Json) -> str:
    names = findings.metric_names(document)[:2]
    titles = ["cell", "verdict", "gradient error", "tolerance", *(f"final {_prose(name, 40)}" for name in names)]
    rows = [titles, ["---"] * 2 + ["--:"] * (len(titles) - 2)]
    for cell in findings.unique(document["references"] + document["cells"]):
        causes = ", ".join(cause["id"] for cause in cell["causes"])
        verdict = (cell["verdict"] or "not finished") + f": {causes}" * bool(causes)
        figures = [number(cell["grad_error"], 2), number(cell["tolerance"], 2)]
        figures += [number(cell["metrics"].get(name)) or "nan" * (name in cell["metrics"]) for name in names]
        role = " (reference)" * (cell["id"] == cell["reference"] and not cell["label"].startswith("reference"))
        rows.append([_code(cell["label"], 160).replace("|", "\\|") + role, verdict, *figures])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _cells(count: int) -> str:
    return f"{count} cell{'s' * (count != 1)}"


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
    fence, space = "`" * (ticks + 1), " " * bool(ticks)
    return f"{fence}{space}{line}{space}{fence}"
