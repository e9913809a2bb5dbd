"""The layouts that a search may choose from: the user's candidates, and the machine's for the keys that are not set."""

from __future__ import annotations

import itertools
import math
import os
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from sweepgrad.driver import gpus
from sweepgrad.errors import BadInput
from sweepgrad.spec import values
from sweepgrad.spec.cell import KEYS, Cell
from sweepgrad.spec.launchers import SlurmKeys
from sweepgrad.spec.request import Request
from sweepgrad.tuning.scripts import Script

MOST_CPU_RANKS = 8  # unless world_size is set: each holds a copy of the model, and all share one machine's memory
NOT_IN_A_SEARCH = {
    "pair": "it crosses all values. Remove it, or set pair=none.",
    "exclude": "list the values to try instead, as in amp=fp32,bf16. Remove it, or set exclude=none.",
    "detach": "it chooses each run from the timings so far, so it must keep running. Use tmux or nohup.",
}


class Layout(NamedTuple):
    """The keys that are searched. The defaults are the reference's."""

    world_size: int = 1
    accum_steps: int = 1
    amp: str = "fp32"
    sync: str = "last"
    parallel: str = "ddp"
    compile: bool = False

    @property
    def kind(self) -> tuple[object, ...]:
        return self.world_size, self.amp, self.parallel

    @property
    def complexity(self) -> tuple[object, ...]:
        """Of layouts that are tied, the least is taken."""
        return (
            self.compile,
            self.world_size,
            self.parallel != "ddp",
            self.amp != "fp32",
            self.accum_steps,
            self.sync != "last",
        )


SEARCHED = (*Layout._fields, "micro_batch")


@dataclass(frozen=True)
class Space:
    base: Cell  # what is trained, in the reference's layout
    choices: dict[str, list[Any]]  # for each key of a Layout but accum_steps, and for accum_steps or micro_batch if set
    memory_limit: int | None = None
    script: Script | None = None

    @classmethod
    def of(cls, request: Request, script: Script | None = None) -> Space:
        """Raises BadInput for keys that leave no layout."""
        cells, base = request.cells, _without_layout(script.cell if script else request.cells[0])
        own = {key: list(dict.fromkeys(getattr(cell, key) for cell in cells)) for key in SEARCHED}
        own = {key: some for key, some in own.items() if key in request.given and some != [None]}
        if {"micro_batch", "accum_steps"} <= own.keys() and any(cell.batch != cell.effective_batch for cell in cells):
            raise BadInput(
                f"micro_batch={_listed(own['micro_batch'])} and accum_steps are both set, but tune keeps "
                f"effective_batch={base.effective_batch}, so one follows from the other. Remove one of them."
            )
        if "micro_batch" in own:
            own.pop("accum_steps", None)
        sound = {
            key: [c for c in KEYS[key].choices if c not in KEYS[key].faults] for key in ("amp", "sync", "parallel")
        }
        ranks = own.get("world_size") or _world_sizes(request, base)
        choices = {"world_size": ranks, **sound, "compile": [False, True]}
        choices |= _fixed_in(script) if script else {}
        space = cls(base, choices | own, request.options.memory_limit, script)
        if not space.ladders:
            split = " ".join(
                f"{key}={_listed(own[key])}" for key in ("world_size", "accum_steps", "micro_batch") if key in own
            )
            raise BadInput(
                f"{split} cannot split effective_batch={base.effective_batch}. Use smaller values, or a larger batch."
            )
        return space

    def cell(self, layout: Layout) -> Cell:
        if self.script and not self.script.takes("amp"):  # Its reference has its precision too.
            layout = layout._replace(amp=self.script.cell.amp)
        return replace(self.base, **layout._asdict())

    @property
    def typed(self) -> Layout | None:
        """A script's own, as its command has it."""
        return (
            Layout(cell.world_size, cell.accum_steps, cell.amp) if (cell := self.script and self.script.cell) else None
        )

    @property
    def description(self) -> str:
        split = "micro_batch" if "micro_batch" in self.choices else "accum_steps"
        return " ".join(
            f"{key}={_listed(some)}" for key, some in ({"world_size": [], split: ["auto"]} | self.choices).items()
        )

    @property
    def tries_compiling(self) -> bool:
        """It is left to the search. The ladders are then uncompiled, as compiling each layout would take too long."""
        return len(self.choices["compile"]) > 1

    @cached_property
    def ladders(self) -> list[list[Layout]]:
        """Each holds layouts that differ only in accum_steps, from the largest micro-batch to the smallest."""
        keys = ("world_size", "amp", "sync", "parallel")
        found = (
            tuple(
                self._plainest(Layout(ranks, steps, amp, sync, parallel, all(self.choices["compile"])))
                for steps in self._accumulations(ranks)
            )
            for ranks, amp, sync, parallel in itertools.product(*(self.choices[key] for key in keys))
        )
        return [list(ladder) for ladder in dict.fromkeys(found) if ladder]

    def holds(self, layout: Layout) -> bool:
        return any(self.uncompiled(layout) in ladder for ladder in self.ladders)

    def uncompiled(self, layout: Layout) -> Layout:
        """Unless compile=true is pinned."""
        return layout._replace(compile=False) if self.tries_compiling else layout

    def _plainest(self, layout: Layout) -> Layout:
        """One rank has nothing to shard or to sync, and a single micro-batch is also the last."""
        idle = ["sync", "parallel"] if layout.world_size == 1 else ["sync"] if layout.accum_steps == 1 else []
        plain = {key: KEYS[key].default for key in idle if KEYS[key].default in self.choices[key]}
        return layout._replace(**plain)

    def _accumulations(self, ranks: int) -> list[int]:
        batch = self.base.effective_batch
        if "micro_batch" in self.choices:
            found = [math.ceil(batch / (ranks * size)) for size in self.choices["micro_batch"]]
        else:
            found = self.choices.get("accum_steps") or _even_splits(batch // ranks)
        if self.script:  # Its flag holds one size for all micro-batches.
            found = [steps for steps in found if not self.cell(Layout(ranks, steps)).impossible()]
        return sorted({steps for steps in found if steps * ranks <= batch})


def _fixed_in(script: Script) -> dict[str, list[Any]]:
    """How it syncs, shards and compiles is its own affair, and so is what it has no flag for."""
    fixed = {key: [KEYS[key].default] for key in ("sync", "parallel", "compile")}
    fixed |= {key: [getattr(script.cell, key)] for key in ("accum_steps", "amp") if not script.takes(key)}
    if script.has_one_process or script.cell.tensor_parallel > 1:
        fixed["world_size"] = [script.cell.world_size]
    return fixed


def is_left_open(key: str, value: Any) -> bool:
    """To type `accum_steps=auto` or `amp=auto` is to leave the key out. A cell could not take that value."""
    return values.word(key) in Layout._fields and values.word(value) == "auto"


def _even_splits(examples: int) -> list[int]:
    """The divisors, with more steps between any two of which one is over twice the other."""
    small = [count for count in range(1, math.isqrt(examples) + 1) if examples % count == 0]
    found = [1]
    for divisor in sorted({*small, *(examples // count for count in small)})[1:]:
        while 2 * found[-1] < divisor:
            found.append(2 * found[-1])
        found.append(divisor)
    return found


def _world_sizes(request: Request, base: Cell) -> list[int]:
    """Powers of two up to what one machine holds with a GPU or cores for each rank, and that number itself."""
    launcher = request.launcher
    if isinstance(launcher, SlurmKeys):
        most = min(launcher.ranks_per_node, launcher.gpus_per_node or launcher.ranks_per_node)
    else:
        on_cores = min(len(os.sched_getaffinity(0)) // launcher.cpus_per_task, MOST_CPU_RANKS)
        most = (base.device != "cpu" and gpus.count()) or max(1, on_cores)
    return sorted({most, *(2**power for power in range(most.bit_length()))})


def _without_layout(cell: Cell) -> Cell:
    return replace(cell, micro_batch=None, **Layout()._asdict())


def _listed(some: list[Any]) -> str:
    return ",".join(dict.fromkeys(map(values.show, some)))


def check(request: Request) -> None:
    """Raises BadInput for a request that is no search of layouts."""
    options = request.options
    for cell in request.cells:
        _check_cell(cell)
    if options.reference == "none":
        raise BadInput("reference=none gives no verdict, and tune names only a layout that is equivalent. Remove it.")
    for name, why in NOT_IN_A_SEARCH.items():
        if value := getattr(options, name):
            raise BadInput(f"{name}={values.show(value)} does not go with tune: {why}")
    if read := [name for name in SEARCHED if name in request.interpolated]:
        fix = "Give that setting a fixed value."
        raise BadInput(f"A setting reads ${{{read[0]}}}, so layouts would not train the same thing. {fix}")
    _check_one_training(request)


def _check_cell(cell: Cell) -> None:
    for name in ("sync", "parallel", "compile", "against", "resume_with", "audit_steps") if cell.script else ():
        if (value := getattr(cell, name)) != KEYS[name].default:
            raise BadInput(f"{name}={values.show(value)} does not go with tuning a script. Remove it.")
    if not cell.probe:
        raise BadInput("probe=false gives no verdict, and tune names only a layout that is equivalent. Remove it.")
    for name, key in KEYS.items():
        if key.faults and (value := getattr(cell, name)) in key.faults:
            raise BadInput(f"{name}={value} is wrong on purpose, so tune would reject it. Use {name}={key.default}.")


def _check_one_training(request: Request) -> None:
    first = _without_layout(request.cells[0])
    if all(_without_layout(cell) == first for cell in request.cells):
        return
    groups = {name: [own[name] for own in request.groups] for name in (request.groups or [{}])[0]}
    keys = {name: [cell.value(name) for cell in request.cells] for name in request.swept if name not in SEARCHED}
    name, some = next((name, some) for name, some in (groups | keys).items() if some.count(some[0]) < len(some))
    raise BadInput(
        f"{name}={_listed(some)}: tune compares ways to run one training, so give it one value. "
        f"Only these take several: {', '.join(SEARCHED)}."
    )
