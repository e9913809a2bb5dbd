"""What the command line prints. Text from a user's task or script is never read as markup or as an escape code."""

import contextlib
import functools
import shlex
import sys
from collections.abc import Iterator

from rich.console import Console
from rich.text import Text

from sweepgrad.analysis.tuning import TuneResult
from sweepgrad.folder.store import Store
from sweepgrad.report import text, tuning
from sweepgrad.report.formats import short
from sweepgrad.report.table import Activities, Standings
from sweepgrad.results import SweepResult
from sweepgrad.secrets.hidden import Secrets
from sweepgrad.spec.environment import called_as
from sweepgrad.spec.values import printable

_hidden: list[Secrets] = []


@functools.cache
def console() -> Console:
    with contextlib.suppress(AttributeError):
        sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    return Console(width=None if sys.stdout.isatty() else text.PLAIN_WIDTH, markup=False, highlight=False, emoji=False)


@contextlib.contextmanager
def hiding(secrets: Secrets) -> Iterator[None]:
    """Messages may quote what was asked for, as a dry run's sbatch script does."""
    _hidden.append(secrets)
    try:
        yield
    finally:
        _hidden.pop()


def _shown(message: str) -> str:
    return printable(_hidden[-1].message(message) if _hidden else message)


def say(message: str = "") -> None:
    _print(Text(_shown(message)))


def warn(message: str) -> None:
    print(f"sweepgrad: {_shown(message)}", file=sys.stderr)


def _print(line: Text) -> None:
    console().print(line, soft_wrap=True)


def print_tuning(found: TuneResult, links: list[str], files: bool = True) -> None:
    store = Store(found.dir)
    say()
    for line in tuning.lines(found, console().width):
        _print(line)
    if files:
        say(f"Answer:  {short(store.tuning_file)}")
    if files and any(candidate.cell for candidate in found.candidates):
        say(f"Report:  {short(store.report_file)}\nResults: {short(store.results_file)}")
    for link in links:
        say(link)


def print_results(results: SweepResult, activity: Activities, links: list[str], standings: Standings = None) -> None:
    store, folder, width = Store(results.dir), shlex.quote(short(results.dir)), console().width
    say()
    for line in text.lines(results, activity, width, standings):
        _print(line)
    if any(cell.verdict is None for cell in results.cells) and not activity:
        say(f"No job is left for the stopped cells. {store.how_to_go_on()}")
    if store.report_file.exists():
        beside = f", and {store.csv_file.name} beside it" if store.csv_file.exists() else ""
        say(f"Report:  {short(store.report_file)}\nResults: {short(store.results_file)}{beside}")
    else:
        say(f"For a report: {called_as()} report {folder}")
    for link in links:
        say(link)
