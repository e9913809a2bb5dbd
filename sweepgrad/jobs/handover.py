"""A look that ran a cell's own command for all its updates is that cell's main run, which so need not be made again."""

import shutil
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from sweepgrad import ledger
from sweepgrad.folder.files import Json, read_json, read_lines, write_json, write_text
from sweepgrad.folder.store import CellFolder
from sweepgrad.jobs.failures import Failure
from sweepgrad.ledger import Fact, Seen
from sweepgrad.sandbox.files import libraries
from sweepgrad.spec import inputs

FILE = "run.json"  # in a look's folder, until a cell takes the run over
ONLY_OF_A_LOOK = (Seen.OPTION, Seen.READS, Seen.FLAGS, Seen.GIVEN)


@dataclass(frozen=True)
class MainRun:
    failure: Failure | None
    reports: dict[int, Json]  # by rank
    provenance: Json
    seconds: float


def offer(look: CellFolder, run: MainRun) -> None:
    write_json(look.path / FILE, asdict(run), durable=False)


def take(look: CellFolder, cell: CellFolder) -> MainRun | None:
    """None if the run has been taken before, or if a file of the user's has changed since."""
    offered = read_json(look.path / FILE)
    (look.path / FILE).unlink(missing_ok=True)
    if offered is None or inputs.changed(_read_by(look), {}):
        return None
    _move(look, cell)
    failure = Failure(**offered["failure"]) if offered["failure"] else None
    if failure and failure.cell:
        failure = replace(failure, cell=cell.path.name)
    reports = {int(rank): report for rank, report in offered["reports"].items()}
    return MainRun(failure, reports, offered["provenance"], offered["seconds"])


def _read_by(look: CellFolder) -> dict[str, str]:
    """The stamps of the user's files that it read."""
    others = ("$", *libraries.FOLDERS)
    stamps = look.inputs().items()
    return {name: stamp for name, stamp in stamps if not (name.startswith(others) or stamp.startswith(inputs.OUTLINE))}


def _move(look: CellFolder, cell: CellFolder) -> None:
    """The look keeps its ledgers and logs, from which the command is read again the next time."""
    cell.path.mkdir(parents=True, exist_ok=True)
    cell.discard_script_files(of_a_replay=False)
    written = look.script_files(of_a_replay=False)
    for tree in filter(Path.exists, (written.inside, written.outside, written.deleted)):
        tree.rename(cell.path / tree.name)
    shutil.rmtree(cell.readings, ignore_errors=True)
    if look.readings.exists():
        look.readings.rename(cell.readings)
    for file in filter(Path.exists, [*look.path.glob("rank*.log"), look.inputs_file, look.config_file]):
        shutil.copyfile(file, cell.path / file.name)
    for file in look.path.glob("ledger*.jsonl"):
        lines = (line.rstrip("\n") for line in read_lines(file) if not _is_only_of_a_look(line))
        write_text(cell.path / file.name, "".join(f"{line}\n" for line in lines))


def _is_only_of_a_look(line: str) -> bool:
    entry = ledger.decode(line) if line.startswith('{"$":"Fact"') else None
    return isinstance(entry, Fact) and entry.name in ONLY_OF_A_LOOK
