"""A script's readings, and the history that is made of them while it runs.

Each rank writes a file for each try. A line has `step`, the updates so far, and may have:

    seen                              this rank's examples so far
    examples, backwards, loss,
    squares, lr, seconds              its figures of that update. The ranks' `squares` add up to the squared norm
    logged, printed                   numbers by name
    saved                             the time at which torch.save was called
    resumed                           the earlier lines of this try came before its `step` was known
"""

import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path

from sweepgrad.folder import history
from sweepgrad.folder.files import Json, open_fresh, read_lines
from sweepgrad.folder.store import CellFolder
from sweepgrad.results import FIELDS

LAST_WRITES_S = 60  # for which a try may have gone on writing after its last reading, if its job was killed
OWN_COLUMNS = "step tokens grad_norm grad_norm_clipped clipped loss_scale skipped syncs lr step_seconds"
IN_A_SUMMARY = "cause evidence fix best best_by"
TAKEN = {*OWN_COLUMNS.split(), *IN_A_SUMMARY.split(), *FIELDS}


def file(folder: CellFolder, attempt: int, rank: int) -> Path:
    return folder.readings / f"{attempt}-{rank}.jsonl"


def begin(folder: CellFolder) -> int:
    """Returns the number of the new try."""
    attempt = attempts(folder)
    folder.readings.mkdir(parents=True, exist_ok=True)
    (folder.readings / f"{attempt}.began").touch()
    return attempt


def attempts(folder: CellFolder) -> int:
    return len(list(folder.readings.glob("*.began")))


def end(folder: CellFolder, attempt: int) -> None:
    (folder.readings / f"{attempt}.ended").touch()


def spans(folder: CellFolder, before: int) -> list[tuple[float, float]]:
    """When each earlier try ran, by the file system's clock."""
    found = []
    for attempt in range(before):
        times = [path.stat().st_mtime for path in folder.readings.glob(f"{attempt}[.-]*")]
        was_killed = not (folder.readings / f"{attempt}.ended").exists()
        found.append((min(times), max(times) + LAST_WRITES_S * was_killed))
    return found


def saves(folder: CellFolder, before: int) -> list[Json]:
    """The lines of the earlier tries that have `saved`, the oldest first."""
    paths = (path for attempt in range(before) for path in folder.readings.glob(f"{attempt}-*.jsonl"))
    lines = (json.loads(line) for path in paths for line in read_lines(path) if '"saved"' in line)
    return sorted((line for line in lines if "saved" in line), key=lambda line: line["saved"])


class Readings:
    """Of one try. It gives a row once every rank has passed its update."""

    def __init__(self, folder: CellFolder, attempt: int, ranks: int, peers: int = 1) -> None:
        self.paths, self.replicas = [file(folder, attempt, rank) for rank in range(ranks)], ranks // peers
        self.logged: dict[str, None] = {}  # the names so far, in order
        self.printed: dict[str, None] = {}
        self.backwards = 1  # in the longest update so far
        self._offsets, self._reached = [0] * ranks, [0] * ranks
        self._waiting: dict[int, dict[int, Json]] = {}  # by step and rank

    def rows(self, last: bool) -> Iterator[Json]:
        for rank in range(len(self.paths)):
            for line in self._new_lines(rank):
                self._take(rank, line)
        for step in sorted(self._waiting):
            if last or step < min(self._reached):
                yield self._row(step, [own for _, own in sorted(self._waiting.pop(step).items())])

    def _new_lines(self, rank: int) -> list[Json]:
        try:
            with open_fresh(self.paths[rank]) as opened:
                opened.seek(self._offsets[rank])
                lines = [line for line in opened if line.endswith(b"\n")]
        except FileNotFoundError:
            return []
        self._offsets[rank] += sum(map(len, lines))
        return list(json.loads(b"[" + b",".join(lines) + b"]"))

    def _take(self, rank: int, line: Json) -> None:
        step = self._reached[rank] = line["step"]
        if line.get("resumed") and step:
            self._waiting.pop(0, None)
        if line.keys() & {"examples", "logged", "printed"} or step in self._waiting:
            own = self._waiting.setdefault(step, {}).setdefault(rank, {})
            own |= line | {kind: own.get(kind, {}) | line.get(kind, {}) for kind in ("logged", "printed")}

    def _row(self, step: int, ranks: list[Json]) -> Json:
        row: Json = {"step": step}
        if seen := [own["seen"] for own in ranks if "seen" in own]:
            row["examples_seen"] = round(sum(seen) * self.replicas / len(seen))
        if measured := [own for own in ranks if "examples" in own]:
            row |= self._figures(measured)
        for own in reversed(ranks):  # The first rank's number stands.
            logged = {history.RENAMED * (name in TAKEN) + name: value for name, value in own["logged"].items()}
            row |= logged | {f"eval/{name}": value for name, value in own["printed"].items()}
            self.logged |= dict.fromkeys(logged)
            self.printed |= dict.fromkeys(own["printed"])
        return row

    def _figures(self, ranks: list[Json]) -> Json:
        self.backwards = max(self.backwards, ranks[0]["backwards"])
        examples = round(sum(own["examples"] for own in ranks) * self.replicas / len(ranks))
        losses, squares = [own["loss"] for own in ranks if "loss" in own], [own["squares"] for own in ranks]
        seconds = ranks[0]["seconds"]
        figures = {
            "effective_batch": examples or None,
            "loss": sum(losses) / len(losses) if losses else None,
            "grad_norm": math.sqrt(sum(squares)) if None not in squares and len(ranks) == len(self.paths) else None,
            "lr": ranks[0]["lr"],
            "step_seconds": seconds,
            "samples_per_second": examples / seconds if examples and seconds else None,
        }
        return {name: value for name, value in figures.items() if value is not None}


class LiveHistory:
    """Keeps a plain run's history up to date. A try that has resumed replaces what came after its checkpoint."""

    def __init__(self, folder: CellFolder, ranks: int, peers: int) -> None:
        self.path, self.last_step = folder.history_file, -1
        self.tries = [Readings(folder, attempt, ranks, peers) for attempt in range(attempts(folder))]
        rows: list[Json] = []
        for earlier in self.tries[:-1]:
            rows = _joined(rows, list(earlier.rows(last=True)))
        self._replace(rows)

    def update(self, last: bool = False) -> None:
        rows = list(self.tries[-1].rows(last))
        if rows and rows[0]["step"] <= self.last_step:
            self._replace(_joined(history.History(self.path).rows(), rows))
        elif rows:
            with open(self.path, "a") as opened:
                opened.writelines(map(history.line, rows))
            self.last_step = rows[-1]["step"]

    def _replace(self, rows: list[Json]) -> None:
        self.last_step = rows[-1]["step"] if rows else -1
        if rows:
            history.write(self.path, rows, durable=False)
        else:  # To the W&B worker, a history means that the cell runs.
            self.path.unlink(missing_ok=True)


def _joined(earlier: Iterable[Json], later: list[Json]) -> list[Json]:
    kept = [row for row in earlier if not later or row["step"] <= later[0]["step"]]
    if later and kept and kept[-1]["step"] == later[0]["step"]:
        return [*kept[:-1], kept[-1] | later[0], *later[1:]]
    return [*kept, *later]
