"""sweep.json: the cells of a sweep, frozen when they were submitted."""

from dataclasses import dataclass
from typing import Any

from sweepgrad.folder.files import Json
from sweepgrad.spec.values import show


@dataclass(frozen=True)
class Entry:
    """A cell as it was submitted."""

    settings: Json
    source: str  # the fingerprint of its task or script
    reference: str | None  # its own id if it is one; None for a script without a twin
    skipped: str | None
    command: str  # runs this cell alone


@dataclass(frozen=True)
class Plan:
    name: str
    nonce: str  # keeps this sweep's W&B runs and Slurm jobs apart from all others
    command: str
    cells: list[str]  # the ids that were asked for, in grid order
    varying: list[str]  # keys that differ between them; `task_args.NAME` for a task's argument
    entries: dict[str, Entry]  # with those of earlier grids, whose jobs may still run
    wandb: Json  # mode, project, entity

    @property
    def references(self) -> list[str]:
        wanted = (self.entries[cell] for cell in self.cells if not self.entries[cell].skipped)
        return list(dict.fromkeys(entry.reference for entry in wanted if entry.reference))

    @property
    def runnable(self) -> list[str]:
        """Every cell that this grid runs, once each, references first."""
        return [cell for cell in dict.fromkeys(self.references + self.cells) if not self.entries[cell].skipped]

    def keys(self, cell: str) -> Json:
        """The cell's value for each key that varies."""
        return {key: setting(self.entries[cell].settings, key) for key in self.varying}

    def label(self, cell: str) -> str:
        if self.entries[cell].reference == cell and cell not in self.cells:
            alike = [self.keys(other) for other in self.references]
            own = {key: value for key, value in self.keys(cell).items() if any(k[key] != value for k in alike)}
            return " ".join(["reference", *(f"{key}={show(value)}" for key, value in own.items())])
        settings = self.entries[cell].settings
        keys = self.keys(cell) or {key: settings[key] for key in ("world_size", "accum_steps", "amp")}
        return " ".join(f"{key}={show(value)}" for key, value in keys.items())


def setting(settings: Json, key: str) -> Any:
    group, _, name = key.partition(".")
    return settings[group].get(name) if name else settings[group]
