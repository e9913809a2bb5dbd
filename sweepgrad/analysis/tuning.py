"""What came of a search of layouts. These classes are tune.json, with a type for each field."""

from __future__ import annotations

import dataclasses
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from sweepgrad.analysis.reader import Reader
from sweepgrad.errors import BadInput
from sweepgrad.folder.files import read_json, write_json
from sweepgrad.folder.store import Store
from sweepgrad.results import Config, Failure, SweepResult

Outcome = Literal[
    "best",
    "tied",
    "slower",
    "for_comparison",
    "not_verified",
    "rejected",
    "passed_over",
    "too_large",
    "failed",
    "skipped",
]
MARK = "sweepgrad_tune"  # Its value is the file's format.


@dataclass(frozen=True)
class Candidate:
    """A layout that was run. docs/tune.md explains each outcome."""

    label: str
    settings: Config  # world_size, accum_steps, amp, sync, parallel and compile, as `sweepgrad.run` takes them
    micro_batch: int  # the largest
    outcome: Outcome
    reason: str | None  # why it cannot be used, if it cannot
    samples_per_second: float | None  # with loading the data
    peak_memory_bytes: int | None
    cell: str | None  # its id in the sweep. None if it was only timed briefly
    error: Failure | None


@dataclass(frozen=True)
class Compiling:
    """What torch.compile cost and gained, on the best layout, or else on the fastest that was verified with it."""

    seconds: float
    speedup: float | None  # over the same layout uncompiled, if that was run
    pays_off_after: int | None  # updates. None unless it is faster by more than the timings' noise


@dataclass(frozen=True, repr=False)
class TuneResult:
    """The fastest layout that trains as one process does, and what became of the others.

    Users get it as `Tuning`, from report/public.py, which adds the ways to load and show it.
    """

    dir: Path
    effective_batch: int
    memory_limit: int | None  # in bytes
    candidates: list[Candidate]  # the fastest first
    why_no_best: str | None = None
    command: str | None = None  # runs the best layout alone
    of_a_script: bool = False  # `command` is then the user's own, and the settings alone are no use
    gain: float | None = None  # its speed over the reference's: one process in fp32
    scaling_efficiency: float | None = None  # its speed over world_size times one rank's in the same precision
    seconds: dict[str, float] = field(default_factory=dict)  # in an update: data, compute, communication, optimizer
    compiling: Compiling | None = None
    caveats: list[str] = field(default_factory=list)  # what keeps the timings from telling layouts apart

    @property
    def best(self) -> Candidate | None:
        """Its verdict is `equivalent`. None if no layout's is, and `why_no_best` then says why."""
        return next((candidate for candidate in self.candidates if candidate.outcome == "best"), None)

    @property
    def tied_with(self) -> list[Candidate]:
        return [candidate for candidate in self.candidates if candidate.outcome == "tied"]

    def save(self) -> None:
        """With the verdicts that it rests on."""
        store, own = Store(self.dir), {name: value for name, value in vars(self).items() if name != "dir"}
        candidates = list(map(dataclasses.asdict, self.candidates))
        own |= {"candidates": candidates, "compiling": self.compiling and dataclasses.asdict(self.compiling)}
        best = next((candidate for candidate in candidates if candidate["outcome"] == "best"), None)
        write_json(store.tuning_file, {MARK: 1, "best": best} | own | {"basis": _basis(store, None)}, indent=1)


def saved(store: Store, results: SweepResult | None = None) -> TuneResult | None:
    """None if there is none, or if the folder has since got other cells, timings or verdicts."""
    stored = read_json(store.tuning_file) or {}
    if stored.get(MARK) != 1 or stored.get("basis") != _basis(store, results):
        return None
    own = {name: value for name, value in stored.items() if name in TuneResult.__dataclass_fields__}
    try:
        own["candidates"] = [
            Candidate(**one | {"settings": Config(one["settings"]), "error": one["error"] and Failure(**one["error"])})
            for one in own["candidates"]
        ]
        own["compiling"] = own["compiling"] and Compiling(**own["compiling"])
        return TuneResult(store.path, **own)
    except (KeyError, TypeError):  # It was edited. The sweep's report must still be written.
        return None


def discard(store: Store) -> None:
    """Before a new search. Raises BadInput if the file is someone else's."""
    if os.path.lexists(store.tuning_file) and MARK not in (read_json(store.tuning_file) or {}):
        raise BadInput(f"{store.tuning_file} is not sweepgrad's, and would be overwritten. Move it away, or delete it.")
    store.tuning_file.unlink(missing_ok=True)


def _basis(store: Store, results: SweepResult | None) -> list[list[object]]:
    if not store.plan_file.exists():
        return []
    results = results or Reader(store).results()
    return [[cell.id, cell.verdict, cell.samples_per_second] for cell in results.references + results.cells]
