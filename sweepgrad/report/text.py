"""A sweep's verdict, findings and table as lines of text, for the terminal and for `print(results)`."""

import textwrap
from collections.abc import Iterator

from rich.text import Text

from sweepgrad.report import checks, columns, findings, headline, search, speed, table, two_commands
from sweepgrad.report.answer import answer
from sweepgrad.report.findings import SweepFinding
from sweepgrad.report.formats import short
from sweepgrad.report.next_step import next_step
from sweepgrad.results import SweepResult
from sweepgrad.spec.values import counted, printable

MOST_FINDINGS = 20
PLAIN_WIDTH = 100  # of output that does not go to a terminal


def plain(results: SweepResult) -> str:
    return "\n".join(line.plain for line in lines(results, {}, PLAIN_WIDTH)).rstrip()


def lines(
    results: SweepResult, activity: table.Activities, width: int, standings: table.Standings = None
) -> Iterator[Text]:
    """What a reader came for is first: the verdict, each cause with its line, and the command to run next."""
    blocks = [
        _verdict(results, width),
        *_findings(results, width),
        _next_step(results, width),
        _question(results, width),
        list(two_commands.lines(results, width)),
        _checks(results, width),
        _notes(results, width),
        _seeds(results, width),
        table.lines(results, activity, width, standings),
        _paragraphs([speed.fastest(results), findings.setting(results)], width),
    ]
    for block in filter(None, blocks):
        yield from block
        yield Text()


def _paragraphs(texts: list[str | None], width: int) -> list[Text]:
    return [paragraph(text, width) for text in texts if text]


def _verdict(results: SweepResult, width: int) -> list[Text]:
    best = None if results.question else search.best(results)  # It is then part of the answer.
    return [
        Text(paragraph(headline.headline(results), width).plain, "bold"),
        *_paragraphs([headline.explanation(results), best], width),
    ]


def _findings(results: SweepResult, width: int) -> list[list[Text]]:
    found, several = findings.findings(results), len(results.cells) > 1
    blocks = [list(_finding(finding, several, width)) for finding in found[:MOST_FINDINGS]]
    if len(found) > MOST_FINDINGS:
        blocks.append([Text(f"{len(found) - MOST_FINDINGS} more findings are in the report.")])
    return blocks


def _next_step(results: SweepResult, width: int) -> list[Text]:
    if not (step := next_step(results)):
        return []
    return [paragraph(f"Next: {step.advice}:", width), Text(printable(f"  {step.command}"), "bold")]


def _question(results: SweepResult, width: int) -> list[Text]:
    block = []
    if results.question:
        block += [Text(paragraph(f"Question: {results.question}", width).plain, "bold"), Text("Answer:", "bold")]
        block += [paragraph(text, width, lead="  - ") for text in answer(results)]
    return block + _paragraphs([results.see_also], width)


def _checks(results: SweepResult, width: int) -> list[Text]:
    if len(results.cells) != 1 or not (answers := checks.by_answer(results.cells[0])):
        return []
    return [Text("Checks"), *(paragraph(", ".join(titles), width, label) for label, titles in answers.items())]


def _notes(results: SweepResult, width: int) -> list[Text]:
    several, notes = len(results.cells) > 1, findings.remarks(results)[:MOST_FINDINGS]
    texts = [f"{text} [{counted(count, 'cell')}]" if several else text for text, count in notes]
    return _paragraphs([*texts, two_commands.not_held_against(results.cells)], width)


def _seeds(results: SweepResult, width: int) -> list[Text]:
    groups = table.of_seeds(results)
    return list(table.draw(groups, width)) if groups else []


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
    heading = f"{finding.heading}, {finding.count}" if among_others else finding.heading
    yield Text(printable(heading), f"bold {table.COLOURS[finding.verdict]}")
    if count > 1 and (finding.verdict == "differs" or (finding.verdict == "diverged" and among_others)):
        evidence += f" [{finding.example}]"
    if among_others:
        yield paragraph(finding.where, width, "where")
    for label, line in zip(("line:", "calls:"), finding.lines, strict=False):
        yield Text(printable(f"  {label:<10}{line.site}\n{' ' * 14}{line.text}"))
    parts = {"evidence" if finding.kind else "why": evidence, "effect": finding.effect, "fix": finding.fix}
    yield from (paragraph(text, width, label) for label, text in parts.items() if text)
    if finding.traceback:
        yield Text(printable(textwrap.indent(finding.traceback.rstrip(), "    ")))
    if finding.log:
        yield Text(printable(f"  log:      {short(finding.log)}"))
