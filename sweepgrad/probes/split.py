"""Ask whether an objective splits at all: the weighted pieces against the whole batch."""

import copy
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sweepgrad.ledger import Fact, Gap, Split
from sweepgrad.probes import batches
from sweepgrad.probes.randomness import Still, seed_all
from sweepgrad.probes.replay import ODD_SCALE, Total, norms, out_of_memory
from sweepgrad.probes.sketch import Sketcher
from sweepgrad.probes.snapshot import Snapshot
from sweepgrad.task import Task

FLOORS = 8
# Models cast to float32 inside even when they run in float64, so less than this is never held against them.
LEAST_TOLERANCE = {"float64": 1e-6, "fp32": 1e-5}
Examples = list[Any]


class _Unjudged(Exception):
    pass


def check_split(
    task: Task,
    model: nn.Module,
    names: Sequence[str],
    pieces: Sequence[Examples],
    small: bool,
    beat: Callable[[], None],
) -> Split | Fact:
    """Tries the whole update, then ever fewer examples if memory runs out; each in float64, then in fp32.

    `small` skips all but the last try, which needs no more memory than training does.
    """
    if any(isinstance(module, nn.SyncBatchNorm) for module in model.modules()):
        return Fact("split_unjudged", "SyncBatchNorm cannot run outside the process group")
    first, half = pieces[0], len(pieces[0]) // 2
    tries = [] if small else [pieces, pieces[:2]] if len(pieces) > 2 else [pieces]
    tries += [[first[:half], first[half:]]] if half else []
    reason = "not even two examples fit in memory together"
    for parts, precision in itertools.product(tries, ("fp32",) if small else ("float64", "fp32")):
        snapshot = Snapshot(model) if precision == "fp32" else None
        try:
            subject = model if snapshot else copy.deepcopy(model).double()
            return _Check(task, subject, names, precision, beat).run(parts, whole_update=parts is pieces)
        except _Unjudged as error:
            return Fact("split_unjudged", str(error))
        except Exception as error:
            if not out_of_memory(error):
                reason = f"the pieces did not run as one batch ({type(error).__name__}: {str(error)[:200]})"
        finally:
            if snapshot:
                snapshot.restore()
    return Fact("split_unjudged", reason)


def collate(task: Task, examples: Examples) -> Any:
    if task.collate is None:
        return torch.utils.data.default_collate(examples)
    return task.collate(batches.map_tensors(examples, lambda tensor: tensor))  # It may pop from its examples.


def collates_at_random(task: Task, examples: Examples) -> bool:
    def once(seed: int) -> int:
        seed_all("collate", seed)
        return batches.digest(collate(task, examples))

    return once(0) != once(1)


class _Check:
    def __init__(self, task: Task, model: nn.Module, names: Sequence[str], precision: str, beat: Callable[[], None]):
        self.task, self.model, self.precision, self.beat = task, model, precision, beat
        self.parameters: list[Tensor] = [model.get_parameter(name) for name in names]
        self.snapshot = Snapshot(model)

    def run(self, parts: Sequence[Examples], whole_update: bool) -> Split:
        examples = [example for part in parts for example in part]
        whole, pieces = self._collate(examples, parts)
        counts = [self._count(piece, len(part)) for piece, part in zip(pieces, parts, strict=True)]
        if not sum(counts):
            raise ValueError("nothing to count")
        kept = [(piece, count / sum(counts)) for piece, count in zip(pieces, counts, strict=True) if count]

        target = self._gradient(whole)
        length = float(norms(target.tensors).norm())
        if not 0 < length < float("inf"):
            raise _Unjudged("the whole batch's gradient was zero or not finite once its randomness was held still")
        noise = float(target.distances(self._gradient(whole, scale=ODD_SCALE).tensors).norm())

        sketcher = Sketcher(self.parameters, width=4093)
        combined, sketches = Total(self.parameters), []
        for piece, weight in kept:
            self._backward(piece)
            sketches.append(sketcher(p.grad for p in self.parameters))
            combined.absorb(weight)
        summing = torch.finfo(combined.flat.dtype).eps * float(combined.magnitudes.norm())
        tolerance = max(FLOORS * max(noise, summing) / length, LEAST_TOLERANCE[self.precision])
        gap = Gap(float(target.distances(combined.tensors).norm().nan_to_num(float("inf"))) / length, tolerance)
        del combined

        fitted, repeatable = None, True
        if gap.score > 1:
            fitted = _fit(np.array(sketches), sketcher(target.tensors), max(tolerance, gap.error * 1e-3))
            repeatable = float(target.distances(self._gradient(whole, seed=1).tensors).norm()) / length <= tolerance
        batch_norms = [
            name or type(module).__name__
            for name, module in self.model.named_modules()
            if isinstance(module, nn.modules.batchnorm._BatchNorm) and (module.training or module.running_mean is None)
        ]
        weights = [weight for _, weight in kept]
        return Split(gap, self.precision, len(examples), whole_update, weights, fitted, batch_norms, repeatable)

    def _collate(self, examples: Examples, parts: Sequence[Examples]) -> tuple[Any, list[Any]]:
        if not collates_at_random(self.task, examples):
            return collate(self.task, examples), [collate(self.task, part) for part in parts]
        # A collate that masks at random would mask each piece anew. Cut the whole batch into pieces instead.
        whole = collate(self.task, examples)
        if any(tensor.shape[:1] != (len(examples),) for tensor in batches.tensors(whole)):
            raise _Unjudged("collate draws random numbers, and its batch cannot be cut into rows")
        ends = itertools.pairwise([0, *itertools.accumulate(map(len, parts))])
        return whole, [batches.map_tensors(whole, lambda t, rows=slice(*e): t[rows]) for e in ends]  # type: ignore[misc]

    def _count(self, batch: Any, examples: int) -> float:
        return float(self.task.count(batches.fresh(batch, torch.device("cpu")))) if self.task.count else examples

    def _gradient(self, batch: Any, scale: float = 1.0, seed: int = 0) -> Total:
        total = Total(self.parameters)
        self._backward(batch, scale, seed)
        total.absorb(1 / scale)
        return total

    def _backward(self, batch: Any, scale: float = 1.0, seed: int = 0) -> None:
        self.beat()
        self.snapshot.restore()
        batch = batches.fresh(batch, self.parameters[0].device)
        if self.precision == "float64":
            batch = batches.map_tensors(batch, lambda t: t.double() if t.is_floating_point() else t)
        seed_all("still", seed)
        with Still():
            (self.task.loss(self.model, batch).sum() * scale).backward()


def _fit(pieces: Any, whole: Any, tolerance: float) -> list[float] | None:
    """Weights under which the pieces do add up to the whole, if the fit is too good to be chance."""
    if not np.isfinite(pieces).all():
        return None
    weights = np.linalg.lstsq(pieces.T, whole, rcond=None)[0]
    exact = np.linalg.norm(weights @ pieces - whole) <= tolerance * np.linalg.norm(whole)
    return weights.tolist() if exact and np.count_nonzero(whole) > len(pieces) and weights.min() > -1e-3 else None
