"""A sweep's table and findings as lines of text, for the terminal and for `print(results)`."""

import textwrap
from collections.abc import Iterator

from rich.text import Text

from sweepgrad.report import columns, findings, search, speed, table, two_commands
from sweepgrad.report.answer import answer
from sweepgrad.report.findings import SweepFinding
from sweepgrad.report.formats import short
from sweepgrad.results import SweepResult
from sweepgrad.spec.values import counted, printable

MOST_FINDINGS = 20
PLAIN_WIDTH = 100  # of output that does not go to a terminal


def plain(results: SweepResult) -> str:
    return "\n".join(line.plain for line in lines(results, {}, PLAIN_WIDTH)).rstrip()


def lines(
    results: SweepResult, activity: table.Activities, width: int, standings: table.Standings = None
) -> Iterator[Text]:
    yield from table.lines(results, activity, width, standings)
    if setting := findings.setting(results):
        yield paragraph(setting, width)
    yield Text()
    yield Text(findings.tally(results), "bold")
    if len(results.cells) == 1 and (checks := findings.checks(results.cells[0])):
        yield paragraph(checks, width)
    yield from two_commands.lines(results, width)
    found, several = findings.findings(results), len(results.cells) > 1
    for finding in found[:MOST_FINDINGS]:
        yield Text()
        yield from _finding(finding, several, width)
    yield Text(f"\n{len(found) - MOST_FINDINGS} more findings are in the report.\n" if found[MOST_FINDINGS:] else "")
    notes = findings.remarks(results)[:MOST_FINDINGS]
    for text, count in notes:
        yield paragraph(f"{text} [{counted(count, 'cell')}]" if several else text, width)
    if groups := table.of_seeds(results):
        if notes:
            yield Text()
        yield from table.draw(groups, width)
        yield Text()
    best = None if results.question else search.best(results)  # It is then part of the answer.
    yield from (
        paragraph(text, width)
        for text in (best, speed.fastest(results), two_commands.not_held_against(results.cells))
        if text
    )
    yield from _question(results, width)


def _question(results: SweepResult, width: int) -> Iterator[Text]:
    if results.question:
        yield Text()
        yield Text(paragraph(f"Question: {results.question}", width).plain, "bold")
        yield Text("Answer:", "bold")
        yield from (paragraph(text, width, lead="  - ") for text in answer(results))
    if results.see_also:
        yield paragraph(results.see_also, width)
    if results.question or results.see_also:
        yield Text()


def paragraph(text: str, width: int, label: str = "", lead: str = "") -> Text:
    lead = f"  {label + ':':<10}" if label else lead
    wrapped = textwrap.fill(
        text,
        min(width, columns.WIDEST_PROSE),
        initial_indent=lead,
        subsequent_indent=" " * len(lead),
        break_long_words=False,
        break_on_hyphens=False,
    )
    return Text(printable(wrapped))


def _finding(finding: SweepFinding, among_others: bool, width: int) -> Iterator[Text]:
    count, evidence = len(finding.cells), finding.evidence
    heading = f"{finding.heading}, {counted(count, 'cell')}" if among_others else finding.heading
    yield Text(printable(heading), f"bold {table.COLOURS[finding.verdict]}")
    if count > 1 and finding.verdict == "differs":
        evidence += f" [{finding.example}]"
    parts = {
        "where": finding.where if among_others else None,
        "evidence" if finding.kind else "why": evidence,
        "effect": finding.effect,
        "fix": finding.fix,
    }
    yield from (paragraph(text, width, label) for label, text in parts.items() if text)
    for label, line in zip(("line:", "calls:"), finding.lines, strict=False):
        yield Text(printable(f"  {label:<10}{line.site}\n{' ' * 14}{line.text}"))
    if finding.traceback:
        yield Text(printable(textwrap.indent(finding.traceback.rstrip(), "    ")))
    if finding.log:
        yield Text(printable(f"  log:      {short(finding.log)}"))
