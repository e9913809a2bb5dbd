"""A task's loss as named terms, and what each is the mean over. A plain loss is one term, and a plain count holds for
every term.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sweepgrad.errors import TaskError
from sweepgrad.runtime.batches import fresh
from sweepgrad.task import Task

UNNAMED = ""
Terms = dict[str, Tensor]
Counts = dict[str, float]  # or shares of them


def means_of(task: Task, model: nn.Module, batch: Any, device: torch.device) -> Terms:
    found = task.loss(model, batch)
    if not isinstance(found, Mapping):
        return {UNNAMED: _mean(found, "", device)}
    return {
        str(name): _mean(torch.tensor(float(term)) if isinstance(term, int | float) else term, f" for {name}", device)
        for name, term in found.items()
    }


def _mean(loss: Any, which: str, device: torch.device) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        what = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise TaskError(
            f"Task.loss returned {what}{which}, which is no scalar tensor. Return the mean loss, or {{name: mean}}."
        )
    return loss.reshape(()).to(
        loss.device if loss.requires_grad else device, torch.promote_types(loss.dtype, torch.float32)
    )


def zero(device: torch.device) -> Tensor:
    """A loss with nothing to count. It takes a backward, and reaches no parameter."""
    return torch.zeros((), device=device, requires_grad=True)


def counts_of(task: Task, batch: Any, examples: int) -> Counts:
    if task.count is None:
        return {UNNAMED: float(examples)}
    found = task.count(fresh(batch, torch.device("cpu")))
    if isinstance(found, Mapping):
        return {str(name): _count(value, f" for {name}") for name, value in found.items()}
    return {UNNAMED: _count(found, "")}


def _count(value: Any, which: str) -> float:
    try:
        count = float(value)
    except (TypeError, ValueError, RuntimeError):
        count = math.nan
    if not 0 <= count < math.inf:
        raise TaskError(f"Task.count(batch) returned {str(value)[:80]}{which}. Return one number that is 0 or more.")
    return count


def for_term(counts: Counts, name: str) -> float:
    return counts.get(name, counts.get(UNNAMED, 0.0))


def counted(terms: Terms, counts: Counts) -> Terms:
    """Without the terms that have nothing to count. Their mean is 0 / 0, which a weight of 0 would not remove."""
    for name in terms:
        if name not in counts and UNNAMED not in counts:
            loss = f"the term {name}" if name else "one loss"
            raise TaskError(
                f"Task.loss returned {loss}, and Task.count has counts for {', '.join(counts) or 'nothing'}. Give each "
                "term a count under its own name, or return one count for all."
            )
    return {name: term for name, term in terms.items() if for_term(counts, name)}


def added(every: Iterable[Counts]) -> Counts:
    pieces = list(every)
    names = dict.fromkeys(name for counts in pieces for name in counts)
    return {name: math.fsum(counts.get(name, 0.0) for counts in pieces) for name in names}


def shares(counts: Counts, whole: Counts) -> Counts:
    return {name: count / whole[name] if count else 0.0 for name, count in counts.items()}
