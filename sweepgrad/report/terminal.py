"""What a sweep prints. Text from a user's task or script is never read as markup or as a terminal's escape code."""

import contextlib
import functools
import shlex
import sys
import textwrap
from pathlib import Path

from rich.console import Console
from rich.text import Text

from sweepgrad.folder.files import Json
from sweepgrad.folder.plan import Plan
from sweepgrad.folder.store import Store
from sweepgrad.report import findings, table
from sweepgrad.report.findings import Finding

MOST_FINDINGS = 20


@functools.cache
def console() -> Console:
    with contextlib.suppress(AttributeError):
        sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    return Console(width=None if sys.stdout.isatty() else 100, markup=False, highlight=False, emoji=False)


def say(text: str = "", style: str = "") -> None:
    console().print(Text(table.printable(text), style), soft_wrap=True)


def warn(text: str) -> None:
    print(f"sweepgrad: {table.printable(text)}", file=sys.stderr)


def _paragraph(text: str, label: str = "") -> None:
    lead = f"  {label + ':':<10}" if label else ""
    width = min(console().width, 120)
    say(
        textwrap.fill(
            text,
            width,
            initial_indent=lead,
            subsequent_indent=" " * len(lead),
            break_long_words=False,
            break_on_hyphens=False,
        )
    )


def short(path: Path | str) -> str:
    return str(Path(path).relative_to(Path.cwd())) if Path(path).is_relative_to(Path.cwd()) else str(path)


def print_plan(plan: Plan, todo: list[str], queued: set[str], jobs: str) -> None:
    waiting = set(todo)

    def fate(cell: str) -> str:
        if cell in queued:
            return "wait"
        return "run" if cell in waiting else "skip" if plan.entries[cell].skipped else "keep"

    lines = [f"{cell}  {fate(cell):<4}  {plan.label(cell)}" for cell in dict.fromkeys(plan.references + plan.cells)]
    print(
        table.printable(
            "\n".join([*lines, "", jobs, f"Dry run: {len(todo)} of {len(lines)} cells would run. Nothing was written."])
        )
    )


def print_start(store: Store, plan: Plan, todo: int, attached: int) -> None:
    total, added = len(plan.cells), len(set(plan.references) - set(plan.cells))
    text = f"{total} cell{'s' * (total != 1)}" + f" and {added} reference{'s' * (added > 1)}" * bool(added)
    if attached:
        text += f"; reattached to {attached} Slurm job{'s' * (attached > 1)}"
    if todo < len(plan.runnable):
        text += f"; {todo} to run"
    say(f"{text}, in {short(store.path)}")


def print_results(store: Store, document: Json, activity: dict[str, str], links: list[str]) -> None:
    say()
    for row in table.lines(document, activity, console().width):
        console().print(row, soft_wrap=True)
    if setting := findings.setting(document):
        _paragraph(setting)
    say()
    say(findings.tally(document), "bold")
    found = findings.findings(document)
    for finding in found[:MOST_FINDINGS]:
        _print_finding(finding, len(document["cells"]) > 1)
    say(f"\n{len(found) - MOST_FINDINGS} more findings are in the report.\n" if len(found) > MOST_FINDINGS else "")
    for text, count in findings.remarks(document)[:MOST_FINDINGS]:
        _paragraph(text + f" [{count} cell{'s' * (count > 1)}]" * (len(document["cells"]) > 1))
    if fastest := findings.fastest(document):
        _paragraph(fastest)
    if any(cell["verdict"] is None for cell in document["cells"]) and not activity:
        folder = shlex.quote(short(store.path))
        _paragraph(
            f"No job is left for the stopped cells. To go on, run the command again with hydra.sweep.dir={folder}"
        )
    if store.report_file.exists():
        say(f"Report:  {short(store.report_file)}\nResults: {short(store.results_file)}")
    else:
        say(f"For a report: python -m sweepgrad report {shlex.quote(short(store.path))}")
    for line in links:
        say(line)


def _print_finding(finding: Finding, among_others: bool) -> None:
    count = len(finding.cells)
    heading = finding.title + f" ({finding.kind})" * bool(finding.kind)
    say()
    say(heading + f", {count} cell{'s' * (count > 1)}" * among_others, f"bold {table.COLOURS[finding.verdict]}")
    if among_others:
        _paragraph(finding.where, "where")
    _paragraph(
        finding.evidence + f" [{finding.example}]" * (count > 1 and finding.verdict == "differs"),
        "evidence" if finding.kind else "why",
    )
    for label, text in (("effect", finding.effect), ("fix", finding.fix)):
        if text:
            _paragraph(text, label)
    if finding.traceback:
        say(textwrap.indent(finding.traceback.rstrip(), "    "))
    if finding.log:
        say(f"  log:      {short(finding.log)}")
