"""`sweepgrad compare A B`: find the two sweeps, and say what changed between them."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from sweepgrad.analysis.matching import match
from sweepgrad.analysis.reader import Reader
from sweepgrad.cli.parser import Parser
from sweepgrad.errors import BadInput
from sweepgrad.folder import git, provenance
from sweepgrad.folder.files import Json, read_json
from sweepgrad.folder.plan import FORMAT
from sweepgrad.folder.store import Store
from sweepgrad.report import comparison, terminal
from sweepgrad.report.formats import short
from sweepgrad.results import SweepResult
from sweepgrad.spec import values

MOST_ROWS = 20
MOST_COMMITS = 5
DEEPEST = 4  # folders below the one that is searched


def main(arguments: list[str]) -> int:
    parser = Parser(
        prog="sweepgrad compare",
        description="Show what changed from one sweep to another: provenance, settings, verdicts, metrics, speed and "
        "memory. Cells are matched by their settings.",
    )
    parser.add_argument("old", metavar="A", help="a sweep's folder, a results.json, or a git revision such as HEAD~1")
    parser.add_argument("new", metavar="B", help="likewise. A revision stands for the newest sweep that ran at it")
    parser.add_argument("--in", dest="among", metavar="DIR", default="sweeps", help="where those are; default: sweeps")
    parser.add_argument("--all", action="store_true", help=f"show more than {MOST_ROWS} rows in a table")
    parser.add_argument(
        "--strict", action="store_true", help="exit with 3 if a verdict got worse, or none was compared"
    )
    given = parser.parse_intermixed_args(arguments)
    old, new = (_find(typed, values.path("--in", given.among)) for typed in (given.old, given.new))
    matched = match(old, new)
    for line in comparison.lines(matched, terminal.console().width, None if given.all else MOST_ROWS):
        terminal.console().print(line, soft_wrap=True)
    return 3 if given.strict and (matched.worse or not matched.judged) else 0


def _find(typed: str, among: Path) -> SweepResult:
    """A sweep wins over a revision of the same name, and a revision over any other file or folder."""
    store = Store(values.path("compare", typed))
    if store.plan_file.is_file():
        return Reader(store).results()
    if store.results_file.is_file() or (store.path.is_file() and store.path.suffix.lower() == ".json"):
        return _from_file(store.results_file if store.path.is_dir() else store.path)
    # The task may lie in another repository than the working directory, so a hash is taken as it is.
    if commit := git.commit(typed, Path.cwd()) or (re.fullmatch(r"[0-9a-fA-F]{4,64}", typed) and typed.lower()):
        return _find(str(_newest_at(typed, commit, among)), among)
    if store.path.is_file():
        return _from_file(store.path)
    if not store.path.exists():
        raise BadInput(f"{typed} is no folder, file or git revision here. Give a sweep's folder or its results.json.")
    return Reader(store).results()  # It refuses, and names the newest sweep in that folder.


def _from_file(path: Path) -> SweepResult:
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] > FORMAT:
            raise BadInput(f"{path} is from a later release than this one. Upgrade sweepgrad.")
        return SweepResult.from_json(stored, path)
    except BadInput:
        raise
    except (ValueError, KeyError, TypeError, AttributeError):
        raise BadInput(f"{path} is not a sweep's results.json. Give one, or the sweep's folder.") from None


def _newest_at(typed: str, commit: str, among: Path) -> Path:
    """One with uncommitted changes did not run that commit's code, so it is taken only if there is no other."""
    sweeps = sorted(_sweeps(among), key=lambda sweep: sweep[1]["started_at"], reverse=True)
    own = [(path, found) for path, found in sweeps if found["git_commit"].startswith(commit)]
    if len({found["git_commit"] for _, found in own}) > 1:
        raise BadInput(f"{typed} is the start of several commits that sweeps ran at. Give more of it.")
    if own:
        return min(own, key=lambda sweep: bool(sweep[1].get("git_dirty") or sweep[1].get("also_ran")))[0]
    known = list(dict.fromkeys(provenance.revision(found) for _, found in sweeps))
    others = f" The newest there ran at {', '.join(known[:MOST_COMMITS])}." if known else ""
    name = typed if commit.startswith(typed.lower()) else f"{typed} ({commit[: provenance.SHORT_COMMIT]})"
    raise BadInput(
        f"No sweep under {short(among)} ran at {name}.{others} Check that commit out and run the sweep, or say where "
        "your sweeps are with --in DIR."
    )


def _sweeps(among: Path) -> Iterator[tuple[Path, Json]]:
    """Each in which a cell has run at a known commit, with its provenance."""
    for folder, inside, files in os.walk(among):
        found = (read_json(Path(folder, "results.json")) or {}).get("provenance") if "results.json" in files else None
        if isinstance(found, dict) and found.get("git_commit") and found.get("started_at"):
            yield Path(folder), found
        too_deep = len(Path(folder).relative_to(among).parts) >= DEEPEST
        skipped = ("cells", "jobs", "wandb") if "sweep.json" in files else ()
        inside[:] = [] if too_deep else sorted(name for name in inside if name[0] != "." and name not in skipped)
