"""The split check: do the gradients of the micro-batches, weighted, add up to that of the whole batch?"""

import contextlib
import copy
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sweepgrad.diagnosis.evidence.sketches import length
from sweepgrad.diagnosis.tolerances import KINK_IN_A_TASK
from sweepgrad.ledger import Fact, Gap, Seen, Sketch, Split, State
from sweepgrad.measure.sketch import WideSketch
from sweepgrad.probes.budget import Budget
from sweepgrad.probes.replay import ODD_SCALE, flat, hand_over
from sweepgrad.runtime import batches, collating, terms
from sweepgrad.runtime.batches import collate
from sweepgrad.runtime.numerics import out_of_memory
from sweepgrad.runtime.randomness import FrozenRandomness, Misaligned, Tape, seed_all
from sweepgrad.runtime.snapshot import Snapshot
from sweepgrad.task import Task

FLOORS = 8
# Models cast to float32 inside even when they run in float64, so less than this is never held against them.
LEAST_TOLERANCE = {"float64": 1e-6, "fp32": 1e-5}
COIN_TOSSES = 8  # seeds to try if one random number decides for the whole batch, as it does in mixup
FEWEST_HALVED = 8  # examples. Fewer than half as many would show too little.
Examples = list[Any]


class _Unjudged(Exception):
    pass


class _NoGradient(_Unjudged):
    pass


def check_split(
    task: Task,
    model: nn.Module,
    names: Sequence[str],
    pieces: Sequence[Examples],
    snapshot: Snapshot,
    budget: Budget | None,
    beat: Callable[[], None],
    wanted: Callable[[str], bool] | None,
) -> list[Split | Fact]:
    """Tries the whole update, then ever fewer examples if those would take too much memory; each in float64, then in
    fp32. With no `budget` there is only a try that needs no more than training does.

    `snapshot` is the model as it stands. If the loss has named terms, each that is `wanted` is checked alone.
    """
    fits = budget.fitting(task, model, pieces[0], snapshot) if budget else lambda *_: True
    reason, coarse = "not even two examples fit in memory together", list[Split | Fact]()
    too_large = False  # The last try in float64 was left out, and did not fail.
    for parts, precision in itertools.product(_ever_fewer(pieces, not budget), ("float64", "fp32")[not budget :]):
        if coarse and precision == "fp32":
            continue
        try:
            if not fits([example for part in parts for example in part], precision):
                too_large |= precision == "float64"
                continue
            subject = model if precision == "fp32" else copy.deepcopy(model).double()
            found = _Check(task, subject, names, precision, snapshot, beat).run(parts, parts is pieces, wanted)
            if not (precision == "fp32" and too_large and any(map(_within_a_kink, found))):
                return found
            coarse = found
        except _Unjudged as error:
            return coarse or [Fact(Seen.SPLIT_UNJUDGED, str(error))]
        except Exception as error:
            too_large = False
            if not out_of_memory(error):
                reason = f"the pieces did not run as one batch ({type(error).__name__}: {str(error)[:200]})"
        finally:
            subject = model
            snapshot.restore()
    return coarse or [Fact(Seen.SPLIT_UNJUDGED, reason)]


def _ever_fewer(pieces: Sequence[Examples], small: bool) -> Iterator[Sequence[Examples]]:
    yield from [] if small else [pieces, pieces[:2]] if len(pieces) > 2 else [pieces]
    examples = pieces[0]
    while half := len(examples) // 2:
        yield [examples[:half], examples[half:]]
        examples = examples[::2] if len(examples) >= FEWEST_HALVED else []


def _within_a_kink(split: Split) -> bool:
    return split.gap.tolerance > KINK_IN_A_TASK or (split.gap.score > 1 and split.gap.error < KINK_IN_A_TASK)


def loss_gap(task: Task, model: nn.Module, parts: Sequence[Examples], draws: bool) -> float:
    """A cheap look, with no backward: how far the micro-batches' mean loss is from the whole batch's, in any term."""
    device, sums = next(model.parameters()).device, []
    for examples in ([example for part in parts for example in part], *parts):
        seed_all("still", 0)
        with torch.no_grad(), FrozenRandomness() if draws else contextlib.nullcontext():
            batch = collate(task, examples)
            counts = terms.counts_of(task, batch, len(examples))
            means = terms.means_of(task, model, batches.fresh(batch, device), device) if any(counts.values()) else {}
        sums.append({name: terms.for_term(counts, name) * float(x) for name, x in terms.counted(means, counts).items()})
    wholes = {name: whole for name, whole in sums[0].items() if 0 < abs(whole) < math.inf}
    gaps = (abs(sum(part.get(name, 0) for part in sums[1:]) / whole - 1) for name, whole in wholes.items())
    return max((math.inf if math.isnan(gap) else gap for gap in gaps), default=0.0)  # A piece with 0 / 0 is far off.


class _Check:
    """It keeps a wide sketch of each gradient, and no copy."""

    def __init__(
        self,
        task: Task,
        model: nn.Module,
        names: Sequence[str],
        precision: str,
        like: Snapshot,
        beat: Callable[[], None],
    ) -> None:
        self.task, self.model, self.precision, self.beat = task, model, precision, beat
        named = dict(model.named_parameters())
        self.parameters: list[Tensor] = [named[name] for name in names]
        seed_all("split")
        for parameter in self.parameters:  # A layer of zeros would pass no gradient to the layers before it.
            if parameter.dim() > 1 and not parameter.any():
                nn.init.normal_(parameter, std=0.02)
        self.snapshot, self.sketch = Snapshot(model, like=like), WideSketch(self.parameters)
        self.tape: Tape | None = None
        self.uses_the_batch = False
        self.term = terms.UNNAMED  # the one that is being checked

    def run(self, parts: Sequence[Examples], whole_update: bool, wanted: Callable[[str], bool] | None) -> list[Any]:
        examples = [example for part in parts for example in part]
        rows = [range(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(map(len, parts))])]
        whole, pieces = self._collate(examples, parts, rows)
        counts = [terms.counts_of(self.task, piece, len(part)) for piece, part in zip(pieces, parts, strict=True)]
        totals = terms.added(counts)
        if not any(totals.values()):
            raise ValueError("nothing to count")
        names = list(filter(wanted, terms.counted(self._means(whole, 0), totals))) if wanted else [terms.UNNAMED]
        splits, nothing = [], None
        for self.term in names:
            shares = [terms.for_term(terms.shares(own, totals), self.term) for own in counts]
            kept = [piece for piece in zip(pieces, rows, shares, strict=True) if piece[-1]]
            try:
                splits.append(replace(self._of_a_term(whole, len(examples), kept), whole_update=whole_update))
            except _NoGradient as error:  # Such a term does not move the model.
                nothing = error
        if nothing and not splits:
            raise nothing
        return splits

    def _of_a_term(self, whole: Any, size: int, kept: list[tuple[Any, range, float]]) -> Split:
        try:
            for seed in range(COIN_TOSSES):
                self.tape = Tape(size)
                split = self._compare(whole, size, kept, seed)
                if split.gap.score > 1 or not self.tape.shared:
                    break
        except (Misaligned, IndexError):
            self.tape = None
            split = self._compare(whole, size, kept, 0)
        split.term, split.collate_uses_the_batch = self.term or None, self.uses_the_batch
        split.state = self._state(kept, split.gap.tolerance) if len(kept) > 1 else None
        return split

    def _compare(self, whole: Any, size: int, pieces: list[tuple[Any, range, float]], seed: int) -> Split:
        target, loss = self._gradient(whole, None, seed)
        if not 0 < (norm := length(target)) < math.inf:
            kind = _Unjudged if norm else _NoGradient
            raise kind("the whole batch's gradient was zero or not finite once its randomness was held still")

        def again(seed: int, scale: float = 1.0) -> float:
            return length(self._gradient(whole, range(size), seed, scale)[0] - target)

        noise, weights = again(seed, ODD_SCALE), [weight for *_, weight in pieces]
        sketches, losses = zip(*(self._gradient(piece, rows, seed) for piece, rows, _ in pieces), strict=True)
        epsilon = torch.finfo(torch.promote_types(self.parameters[0].dtype, torch.float32)).eps
        summing = epsilon * float(np.dot(weights, list(map(length, sketches))))
        tolerance = max(FLOORS * max(noise, summing) / norm, LEAST_TOLERANCE[self.precision])
        error = length(np.dot(weights, sketches) - target) / norm
        gap = Gap(math.inf if math.isnan(error) else error, tolerance)

        fitted, repeatable = None, True
        if gap.score > 1:
            fitted = _fit(np.array(sketches), target, max(tolerance, gap.error * 1e-3))
            if fitted and not math.isclose(np.dot(fitted, np.nan_to_num(losses)), loss, rel_tol=10 * tolerance):
                fitted = None  # The logarithm of a mean also has such weights, but only for its gradient.
            repeatable = again(seed + COIN_TOSSES) / norm <= tolerance
        batch_norms = [
            f"the {type(module).__name__} at {name or 'the top'}"
            for name, module in self.model.named_modules()
            if isinstance(module, nn.modules.batchnorm._BatchNorm) and (module.training or module.running_mean is None)
        ]
        return Split(gap, self.precision, size, True, weights, fitted, batch_norms, repeatable)

    def _state(self, pieces: list[tuple[Any, range, float]], tolerance: float) -> State | None:
        """What a forward changes in the model, and whether that changes the next micro-batch's gradient."""
        (first, first_rows, _), (second, second_rows, _) = pieces[:2]
        alone, _ = self._gradient(second, second_rows, 0)
        left_by_second = self.snapshot.changes()
        self._gradient(first, first_rows, 0)
        if not (left := self.snapshot.changes()):
            return None
        change = length(self._backward(second, second_rows, 0)[0] - alone)
        felt = change / length(alone) if alone.any() else math.inf if change else 0.0
        weights = [name for name, _ in self.model.named_parameters() if name in left]
        return State(weights or list(left), Gap(felt, tolerance), left != left_by_second, bool(weights))

    def _collate(self, examples: Examples, parts: Sequence[Examples], rows: list[range]) -> tuple[Any, list[Any]]:
        join = functools.partial(collate, self.task)
        at_random = collating.is_random(join, examples)
        self.uses_the_batch = at_random and collating.uses_the_batch(join, examples)
        whole, pieces = join(examples), [join(part) for part in parts]
        if not at_random:
            return whole, pieces
        # It would draw anew for each micro-batch. So each gets its own rows of the whole, with its own padding.
        return whole, [_cut(whole, piece, own) for piece, own in zip(pieces, rows, strict=True)]

    def _gradient(self, batch: Any, rows: range | None, seed: int, scale: float = 1.0) -> tuple[Sketch, float]:
        self.snapshot.restore()
        return self._backward(batch, rows, seed, scale)

    def _backward(self, batch: Any, rows: range | None, seed: int, scale: float = 1.0) -> tuple[Sketch, float]:
        """`rows` are those of the whole batch that this one holds. With None, new random numbers are drawn."""
        if self.tape is not None and rows is not None:
            self.tape.rewind(rows)
        with FrozenRandomness(self.tape):
            means = self._means(batch, seed)
            chosen = (mean for name, mean in means.items() if self.term in (name, terms.UNNAMED))
            loss = sum(chosen, terms.zero(self.parameters[0].device))
            hand_over(loss * scale, self.parameters, lambda index, gradient: self.sketch.add(index, flat(gradient)))
        return self.sketch.take() / scale, float(loss.detach())

    def _means(self, batch: Any, seed: int) -> terms.Terms:
        self.beat()
        device = self.parameters[0].device
        batch = batches.fresh(batch, device)
        if self.precision == "float64":
            batch = batches.map_tensors(batch, lambda t: t.double() if t.is_floating_point() else t)
        seed_all("still", seed)
        return terms.means_of(self.task, self.model, batch, device)


def _cut(whole: Any, piece: Any, rows: range) -> Any:
    """`piece` with the values that its examples have in `whole`."""
    fields = iter(batches.tensors(whole))

    def cut(own: Tensor) -> Tensor:
        field = next(fields, own)
        if (place := collating.region(field, own, rows)) is None:
            raise _Unjudged("collate draws random numbers, and its batch cannot be cut into rows")
        if not collating.rest_is_padding(field[rows.start : rows.stop], place):
            raise _Unjudged("collate draws random numbers for the padding too, or crops by the batch")
        return place.clone()

    return batches.map_tensors(piece, cut)


def _fit(pieces: Any, whole: Any, tolerance: float) -> list[float] | None:
    """Weights under which the micro-batches do add up to the whole, if the fit is too good to be chance."""
    if not np.isfinite(pieces).all():
        return None
    weights = np.linalg.lstsq(pieces.T, whole, rcond=None)[0]
    exact = np.linalg.norm(weights @ pieces - whole) <= tolerance * np.linalg.norm(whole)
    return weights.tolist() if exact and np.count_nonzero(whole) > len(pieces) and weights.min() > -1e-3 else None
