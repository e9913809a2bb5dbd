"""How much memory probes may add to a rank."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from sweepgrad.runtime import batches, terms
from sweepgrad.runtime.memory import Peak, room, size_of
from sweepgrad.runtime.snapshot import Snapshot
from sweepgrad.task import Task

COPIES = 6  # of the weights in fp32
ALWAYS = 256 * 2**20  # bytes that a small model may take, whatever its weights
REPLAYS = 4  # copies that replays hold at once: the weights as they were, and three gradients
BACKWARD = 1.5  # the peak of a backward, against that of its forward
MARGIN = 0.8  # of the memory that is free


def copy_of(model: nn.Module) -> int:
    """Bytes."""
    return sum(p.numel() * max(4, p.element_size()) for p in model.parameters())


def lacking(model: nn.Module, ranks_here: int) -> dict[str, float] | None:
    """The bytes that replays need and those that are free for each rank, if these are too few."""
    needed = REPLAYS * copy_of(model)
    free = MARGIN * room(torch.device("cpu"), ranks_here) if needed > ALWAYS / 4 else math.inf
    return {"needed": needed, "free": free} if needed > free else None


@dataclass(frozen=True)
class Budget:
    """For the split check, which runs more examples at once than training does."""

    held: int  # bytes that the probe has taken already

    def fitting(
        self, task: Task, model: nn.Module, piece: list[Any], snapshot: Snapshot
    ) -> Callable[[list[Any], str], bool]:
        """Whether so many examples fit at once in a precision, by what the forward of one micro-batch takes."""
        device, copy, batch = next(model.parameters()).device, copy_of(model), batches.collate(task, piece)
        with contextlib.suppress(Exception), Peak(device) as forward:  # The check itself says what went wrong.
            terms.means_of(task, model, batches.fresh(batch, device), device)
        snapshot.restore()
        activations, size = BACKWARD * forward.bytes, size_of(batches.tensors(batch))
        gradients = 2 * max(size_of([p]) for p in model.parameters())  # A tied weight gets two before they are added.
        allowed = max(COPIES * copy, ALWAYS) - self.held + activations

        def fits(examples: list[Any], precision: str) -> bool:
            padded = size_of(batches.tensors(batches.collate(task, examples))) / size if size else 0
            needed = activations * max(len(examples) / len(piece), padded) + gradients
            needed = 2 * (needed + copy) if precision == "float64" else needed
            least = precision == "fp32" and len(examples) <= max(2, len(piece))  # Without these there is no verdict.
            return (least or needed <= allowed) and (needed < ALWAYS / 4 or needed <= MARGIN * room(device))

        return fits
