"""What an update's gradient should be, worked out without DDP and without the training step's code."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sweepgrad.ledger import Gap
from sweepgrad.runtime.numerics import CLIP_EPSILON, DTYPES, blocks
from sweepgrad.runtime.sums import start_sum
from sweepgrad.runtime.terms import Counts, Terms, counted, for_term, zero

LARGE = 2**14  # elements: a smaller gradient is not worth a hook
FLOORS = 4  # how many noise floors apart two gradients must be to differ
ODD_SCALE = 0.7319  # a loss scale that is no power of two: the gradient is the same, but its rounding is not


def _norm(parts: Iterable[Tensor]) -> Tensor:
    each = [torch.linalg.vector_norm(part, dtype=torch.float64) for part in parts]
    return (each[0] if len(each) == 1 else torch.stack(each).norm()).cpu()


def norms(tensors: Iterable[Tensor]) -> Tensor:
    """One norm per tensor, in float64. A long float32 sum on a CPU is off by up to 1e-4."""
    return torch.stack([_norm(blocks(tensor)) for tensor in tensors])


def hand_over(loss: Tensor, parameters: Sequence[Tensor], take: Callable[[int, Tensor], None]) -> None:
    """A backward that gives `take` each gradient as it arrives and then frees it, so that they never add up to a copy
    of the model.
    """

    def arrived(index: int, parameter: Tensor) -> None:
        if parameter.grad is not None:
            take(index, parameter.grad)
            parameter.grad = None

    with contextlib.ExitStack() as hooks:
        for index, parameter in enumerate(parameters):
            if parameter.numel() >= LARGE:
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(functools.partial(arrived, index)))
        loss.backward()
    for index, parameter in enumerate(parameters):
        arrived(index, parameter)


def flat(tensor: Tensor) -> Tensor:
    """Real numbers in a row; two for each complex one."""
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).flatten()


class Total:
    """The sum of some backwards' gradients. One copy on the host, which does not keep the model alive."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.complex = [p.is_complex() for p in parameters]
        dtype = torch.float64 if any(p.dtype == torch.float64 for p in parameters) else torch.float32
        sizes = [p.numel() * (1 + p.is_complex()) for p in parameters]
        self.flat = torch.zeros(sum(sizes), dtype=dtype)
        self.tensors = self.flat.split(sizes)
        self.magnitudes = torch.zeros(len(parameters), dtype=torch.float64)  # the summands' norms, added up

    def add(self, index: int, gradient: Tensor, factor: float) -> None:
        own = flat(gradient).to(self.flat)
        self.tensors[index].add_(own, alpha=factor)
        self.magnitudes[index] += abs(factor) * _norm(blocks(own))

    @property
    def finite(self) -> bool:
        return bool(_norm(blocks(self.flat)).isfinite())

    def gradients(self) -> list[Tensor]:
        """With each parameter's own number of elements."""
        pairs = zip(self.tensors, self.complex, strict=True)
        return [torch.complex(t[0::2], t[1::2]) if is_complex else t for t, is_complex in pairs]

    def distances(self, others: Iterable[Tensor | None], factor: float = 1.0) -> Tensor:
        """Per tensor, between `others` and this sum times `factor`."""

        def distance(own: Tensor, other: Tensor | None) -> Tensor:
            if other is None:
                return _norm(blocks(own)) * abs(factor)
            return _norm(a * factor - b.to(a) for a, b in zip(blocks(own), blocks(flat(other)), strict=True))

        return torch.stack([distance(own, other) for own, other in zip(self.tensors, others, strict=True)])


@dataclass
class Expected:
    """An update's gradient over all ranks, and how far rounding alone moves each of its tensors."""

    total: Total
    noise: Tensor
    norm_noise: float  # relative, of the norm that a clip would compute
    scale: float  # a loss scale at which nothing overflowed

    def __post_init__(self) -> None:
        self.norms = norms(self.total.tensors)
        self.norm = float(self.norms.norm())

    @property
    def usable(self) -> bool:
        return 0 < self.norm < math.inf and bool(self.noise.isfinite().all())

    def compare(self, got: Iterable[Tensor | None], names: Sequence[str], threshold: float | None) -> tuple[Gap, Gap]:
        """The gap as a whole, and in the tensor that is furthest beyond its own tolerance."""
        kept, noise = 1.0, self.noise
        if threshold is not None:
            kept = min(1.0, threshold / (self.norm + CLIP_EPSILON))
            # torch adds an epsilon to the norm. A correct clip of scaled gradients divides that by the scale.
            noise = noise + self.norms * (self.norm_noise + CLIP_EPSILON / self.norm)
        errors = (self.total.distances(got, kept) / kept).nan_to_num(math.inf, math.inf)
        whole = Gap(float(errors.norm()) / self.norm, FLOORS * float(noise.norm()) / self.norm)
        # Noise measured on a few elements can be too low by chance, so each tensor gets its share of the total.
        sizes = torch.tensor([max(16, tensor.numel()) for tensor in self.total.tensors], dtype=torch.float64)
        floors = torch.maximum(noise, noise.norm() * (sizes / sizes.sum()).sqrt())
        worst = int((errors / floors).argmax())
        length = max(float(self.norms[worst]), float(floors[worst]))
        return whole, Gap(float(errors[worst]) / length, FLOORS * float(floors[worst]) / length, names[worst])


class Replay:
    """One rank's micro-batches of an update. Every rank must make the same calls."""

    def __init__(
        self,
        loss: Callable[[Any], Terms],
        parameters: Sequence[Tensor],
        pieces: Sequence[tuple[Any, Counts]],
        reset: Callable[[], None],
    ) -> None:
        """`pieces`: each batch with its shares of the update's counts. `reset` restores the model and the seeds."""
        self.loss, self.parameters, self.pieces, self.reset = loss, parameters, pieces, reset

    def expected(self, precision: str, scale: float, pieces_in_all: int, optional: bool = False) -> Expected | None:
        """None if the replay is `optional` and could not run on some rank."""
        while True:
            first = self.total(precision, scale, optional)
            if first is None:
                return None
            if scale <= 1 or first.finite:
                break
            scale /= 4  # As a GradScaler would, back off from an overflow.
            del first
        second = self.total(precision, scale * ODD_SCALE, optional)
        if second is None:
            return None
        epsilons = torch.tensor(
            [max(torch.finfo(p.dtype).eps, torch.finfo(first.flat.dtype).eps) for p in self.parameters]
        )
        summing = epsilons * first.magnitudes * max(1.0, math.sqrt(pieces_in_all) / 2)
        exact = float(norms(first.tensors).norm())
        plain = (float(self._norm_as_a_clip_finds_it(total)) for total in (first, second))
        norm_noise = max(abs(norm - exact) for norm in plain) / exact if exact else 0.0
        noise = torch.maximum(first.distances(second.tensors), summing)
        return Expected(first, noise, norm_noise + 2 * float(epsilons.max()), scale)

    def _norm_as_a_clip_finds_it(self, total: Total) -> Tensor:
        pairs = zip(total.gradients(), self.parameters, strict=True)
        return torch.stack([torch.linalg.vector_norm(t.to(p)).float().cpu() for t, p in pairs]).norm()

    def total(self, precision: str, scale: float, optional: bool = False) -> Total | None:
        ranks, dtype = dist.get_world_size(), DTYPES[precision]
        total, failed = Total(self.parameters), 0.0
        self.reset()
        try:
            for batch, shares in self.pieces:
                with torch.autocast(self.parameters[0].device.type, dtype, enabled=dtype is not None):
                    means = counted(self.loss(batch), shares)
                # Times `ranks`, as under DDP's mean: equal factors round alike, so a correct cell's error is 0.
                weighted = (mean * (for_term(shares, name) * ranks) for name, mean in means.items())
                loss = sum(weighted, zero(self.parameters[0].device)) * scale
                hand_over(loss, self.parameters, functools.partial(total.add, factor=1 / (scale * ranks)))
        except Exception:
            if not optional:
                raise
            failed = 1.0
        self.reset()
        summary = torch.cat([total.magnitudes, torch.tensor([failed], dtype=torch.float64)])
        for wait in [start_sum(summary), start_sum(total.flat)]:
            wait()
        if summary[-1]:
            return None
        total.magnitudes = summary[:-1]
        return total
