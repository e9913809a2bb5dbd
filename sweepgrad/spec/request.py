"""All that the driver is asked for: the cells, and the keys that hold for the sweep as a whole."""

from dataclasses import dataclass
from pathlib import Path

from sweepgrad.spec.cell import Cell
from sweepgrad.spec.keys import group, key
from sweepgrad.spec.launchers import Launcher
from sweepgrad.spec.values import choice, flag, optional, positive, text

INSIDE_A_RANK = "SWEEPGRAD_INSIDE_A_RANK"  # A variable that every rank has, so that none can start a sweep of its own.


@dataclass(frozen=True)
class WandbKeys:
    mode: str = key(
        "auto",
        choice("auto", "online", "offline", "disabled", off="disabled"),
        "`auto` is online if you have a W&B key, and offline if not.",
    )
    project: str | None = key(None, optional(text), "Unset, `WANDB_PROJECT` or else `sweepgrad`.", text="list")
    entity: str | None = key(None, optional(text), "Unset, `WANDB_ENTITY` or else your default.")


@dataclass(frozen=True)
class Options:
    strict: bool = key(False, flag, "`true` makes the sweep a CI gate, which fails unless its cells are equivalent.")
    dry_run: bool = key(False, flag, "`true` prints the cells and the jobs, and writes nothing.")
    detach: bool = key(False, flag, "`true` submits to Slurm and returns.")
    hang_timeout_s: float = key(600, positive(), "A cell fails when no rank has made progress for this long.")
    checkpoint_every_s: float = key(600, positive(or_zero=True), "How often a task's cell saves itself.")
    wandb: WandbKeys = group(WandbKeys)


@dataclass(frozen=True)
class Request:
    cells: list[Cell]
    options: Options
    launcher: Launcher
    folder: Path
    command: str  # runs this sweep from a shell; the report shows it
    import_path: tuple[str, ...] = ()  # folders that a task may import from, besides those of a new Python
    brief: bool = False  # scripts get their main run and no replay, which is enough to see their layout
