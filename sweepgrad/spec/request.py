"""All that the driver is asked for: the cells, and the keys that hold for the sweep as a whole."""

import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from sweepgrad.secrets.hidden import Secrets, from_environment
from sweepgrad.spec import selection
from sweepgrad.spec.cell import Cell
from sweepgrad.spec.keys import group, key
from sweepgrad.spec.launchers import Launcher, launcher_overrides
from sweepgrad.spec.tracking import WandbKeys
from sweepgrad.spec.values import choice, flag, memory, optional, positive, text

FREE_TEXT = ("script", "rewrite", "task_args", "script_args", "network_allow", "against", "resume_with")
INSIDE_A_RANK = "SWEEPGRAD_INSIDE_A_RANK"  # A variable that every rank has, so that none can start a sweep of its own.


@dataclass(frozen=True)
class Options:
    pair: str | None = key(
        None,
        selection.paired,
        "Swept keys whose values advance together instead of being crossed, as in `pair=world_size,lr`.",
        text="one",
        also_called=("zip",),
    )
    exclude: str | None = key(
        None,
        selection.some_cells,
        "Leaves out cells with all of these values, as in `exclude=world_size=1,sync=never`. Repeat it for more.",
        text="one",
        also_called=("skip",),
    )
    reference: str = key(
        "auto",
        choice("auto", "none", off="none"),
        "`auto` adds a single-process run, which accumulates if its batch does not fit. `none` runs only your cells.",
    )
    best_by: str | None = key(
        None,
        optional(text, "false", "off"),
        "A held-out or logged metric by which to name the best setting. `min:NAME` or `max:NAME` says which way is "
        "better.",
        text="one",
    )
    baseline: str | None = key(
        None,
        selection.one_cell,
        "The cell that metric differences are taken from, in place of each cell's reference, as in "
        "`baseline=world_size=1,lr=0.003`.",
        text="one",
    )
    question: str | None = key(
        None,
        optional(text, "false", "off"),
        "What the sweep is to find out. It is printed first, and answered at the end from what was measured.",
        text="one",
    )
    see_also: str | None = key(
        None, optional(text, "false", "off"), "A line that follows the answer, such as where to read on.", text="one"
    )
    memory_limit: int | None = key(
        None,
        optional(memory, "false", "off"),
        "For `sweepgrad tune`: the most that a rank's tensors may take, as in `12GiB`. Unset, whatever fits.",
        text="one",
        also_called=("max_memory", "memory", "mem"),
    )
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
    groups: Sequence[dict[str, Any]] = ()  # for each cell, its option of each config group that is swept
    swept: tuple[str, ...] = ()  # the keys that were given several values
    left_out: int = 0  # cells, by `exclude`
    given: frozenset[str] = frozenset()  # the keys of a cell that were typed, or that a config file sets
    interpolated: frozenset[str] = frozenset()  # those that a ${...} in another setting reads
    grows: bool = False  # this command will ask for more cells in the same folder, as a search does
    has_grown: bool = False  # with `grows`: it has asked for its last
    tried: frozenset[str] = frozenset()  # cells that this command has run, and does not run again if they failed
    is_audit: bool = False  # it came from `sweepgrad audit`, where words after the script are the script's own
    others: dict[str, Cell] = field(default_factory=dict)  # by `against`: that command, once it has been read
    will_vary: bool = False  # `tune` will run these commands in other layouts
    pasted: Sequence[Cell] = ()  # `cells` before they were read, each with its launcher
    audited: Sequence[Cell] = ()  # `cells`, each as its audit runs it, which may be with a smaller update
    typed: str = field(default="", repr=False)  # all that was asked for, before any ${oc.env:...} was filled in

    @cached_property
    def environment(self) -> dict[str, str]:
        """The secrets that came from environment variables, by the variable's name."""
        labels = from_environment("", vars(self.options.wandb))  # A group or tag from a plain variable stays readable.
        return labels | from_environment(self.typed, [free_text(self.cells), vars(self.launcher)])

    @cached_property
    def secrets(self) -> Secrets:
        launcher = shlex.join(launcher_overrides(self.launcher))
        return Secrets(self.environment, free_text(self.cells), [self.command, launcher])


def free_text(cells: Iterable[Cell]) -> list[dict[str, Any]]:
    """The settings that can hold a secret, once each."""
    settings = ({key: getattr(cell, key) for key in FREE_TEXT} for cell in cells)
    return list({repr(one): one for one in settings}.values())
