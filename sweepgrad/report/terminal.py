"""What the command line prints. Text from a user's task or script is never read as markup or as an escape code."""

import contextlib
import functools
import shlex
import sys

from rich.console import Console
from rich.text import Text

from sweepgrad.folder.store import Store
from sweepgrad.report import text
from sweepgrad.report.formats import short
from sweepgrad.report.table import Activities
from sweepgrad.results import Results
from sweepgrad.spec.values import printable


@functools.cache
def console() -> Console:
    with contextlib.suppress(AttributeError):
        sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    return Console(width=None if sys.stdout.isatty() else text.PLAIN_WIDTH, markup=False, highlight=False, emoji=False)


def say(message: str = "") -> None:
    _print(Text(printable(message)))


def warn(message: str) -> None:
    print(f"sweepgrad: {printable(message)}", file=sys.stderr)


def _print(line: Text) -> None:
    console().print(line, soft_wrap=True)


def print_results(results: Results, activity: Activities, links: list[str]) -> None:
    store, folder, width = Store(results.dir), shlex.quote(short(results.dir)), console().width
    say()
    for line in text.lines(results, activity, width):
        _print(line)
    if any(cell.verdict is None for cell in results.cells) and not activity:
        advice = f"No job is left for the stopped cells. To go on, run the command again with hydra.sweep.dir={folder}"
        _print(text.paragraph(advice, width))
    if store.report_file.exists():
        say(f"Report:  {short(store.report_file)}\nResults: {short(store.results_file)}")
    else:
        say(f"For a report: python -m sweepgrad report {folder}")
    for link in links:
        say(link)
