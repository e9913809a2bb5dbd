"""A job: some cells and the settings with which they run, frozen at submission."""

from __future__ import annotations

import functools
import uuid
from dataclasses import asdict, dataclass, field
from pathlib import Path

from sweepgrad.folder.files import Json, read_json, write_json
from sweepgrad.folder.round import Round, Survey
from sweepgrad.folder.store import Store


@dataclass
class Job:
    folder: str  # the sweep's, so that a copy of that folder does not claim this job
    workdir: str
    cells: list[str]
    threads: int
    hang_timeout_s: float
    checkpoint_every_s: float
    name: str = field(default_factory=lambda: uuid.uuid4().hex[:8])
    local: Json | None = None  # the driver's process, those of its variables that submitting changes, cells_at_once
    slurm: Json | None = None  # the submission's name, this job's index and id in it, srun's arguments
    held_by: Json | None = None  # the driver that will submit it, once the site's queue has a place
    variables: dict[str, str] = field(default_factory=dict)  # hydra.launcher.env_set
    waits_for_another: bool = False  # a local look: its process stays, for the job that follows
    looks: dict[str, str] = field(default_factory=dict)  # by cell: the folder of a look that is its main run
    two_commands: list[Json] = field(default_factory=list)  # as cells, whose libraries are all imported ahead
    variable_stamps: dict[str, str] = field(default_factory=dict)  # of the driver's environment, as in spec/inputs.py

    @functools.cached_property
    def store(self) -> Store:
        return Store(self.folder)

    @property
    def path(self) -> Path:
        return self.store.jobs / self.name

    @property
    def log(self) -> Path:
        return self.path / "supervisor.log"

    @property
    def successor_file(self) -> Path:
        """Where the driver names the job that this one's process runs next."""
        return self.path / "successor.json"

    @property
    def slurm_id(self) -> str | None:
        return (self.slurm or {}).get("id")

    @property
    def submitted_at(self) -> float:
        return (self.path / "job.json").stat().st_mtime

    def save(self) -> None:
        write_json(self.path / "job.json", asdict(self))

    def state(self) -> Json:
        """`state`: running, ended, interrupted or cancelled; empty until the supervisor has started."""
        return read_json(self.path / "state.json") or {}

    def set_state(self, **state: object) -> None:
        write_json(self.path / "state.json", self.state() | state, durable=False)

    def start_again(self, alone: list[str]) -> None:
        """`alone`: the cells that must have no neighbour this time."""
        write_json(self.path / "state.json", {"alone": alone}, durable=False)

    def surveys(self) -> list[Survey]:
        """Of the GPUs of each node that its ranks have started on."""
        return [Survey(**found) for found in map(read_json, self.path.glob("gpus-*.json")) if found]

    def new_round(self) -> Round:
        path = self.path / f"round-{uuid.uuid4().hex[:8]}"
        path.mkdir(parents=True)
        return Round(path)

    def rounds(self) -> list[Round]:
        return [Round(path) for path in self.path.glob("round-*")]

    def heartbeats(self) -> list[Json]:
        """What rank 0 of each round last said that it was doing."""
        return list(filter(None, (read_json(round.file("pulse", 0)) for round in self.rounds())))

    def heartbeat(self) -> Json | None:
        """That of the cell to blame, if the job has died."""
        return max(self.heartbeats(), key=lambda heartbeat: heartbeat["time"], default=None)

    def pending(self) -> list[str]:
        store = self.store
        return [cell for cell in self.cells if store.cell(cell).record() is None]


def load_job(store: Store, name: str) -> Job | None:
    data = read_json(store.jobs / name / "job.json")
    return Job(**data) if data and Path(data["folder"]).resolve() == store.path.resolve() else None


def load_jobs(store: Store) -> list[Job]:
    found = (load_job(store, path.parent.name) for path in sorted(store.jobs.glob("*/job.json")))
    return [job for job in found if job]


def other_homes(store: Store) -> set[str]:
    """Where the folder lay when Slurm jobs that it cannot claim, and that have not ended, were submitted."""
    unended = (path for path in store.jobs.glob("*") if (read_json(path / "state.json") or {}).get("state") != "ended")
    terms = (read_json(path / "job.json") for path in unended if path.is_dir() and not load_job(store, path.name))
    return {job["folder"] for job in terms if job and job["slurm"]}
