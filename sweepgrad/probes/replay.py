"""What an update's gradient should be, worked out without DDP and without the training step's code."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sweepgrad.ledger import Gap
from sweepgrad.runtime.numerics import CLIP_EPSILON, DTYPES
from sweepgrad.runtime.terms import Counts, Terms, counted, for_term, zero

FLOORS = 4  # how many noise floors apart two gradients must be to differ
ODD_SCALE = 0.7319  # a loss scale that is no power of two: the gradient is the same, but its rounding is not


def norms(tensors: Iterable[Tensor]) -> Tensor:
    """One norm per tensor, in float64. A long float32 sum on a CPU is off by up to 1e-4, so this goes by blocks."""

    def norm(tensor: Tensor) -> Tensor:
        blocks = [torch.linalg.vector_norm(block, dtype=torch.float64) for block in tensor.flatten().split(2**20)]
        return blocks[0] if len(blocks) == 1 else torch.stack(blocks).norm()

    return torch.stack([norm(tensor).cpu() for tensor in tensors])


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

    def absorb(self, parameters: Sequence[Tensor], factor: float) -> None:
        """Add what the parameters hold, times `factor`, and clear it."""
        for index, (parameter, total) in enumerate(zip(parameters, self.tensors, strict=True)):
            if parameter.grad is not None:
                gradient = flat(parameter.grad).to(total)
                total.add_(gradient, alpha=factor)
                self.magnitudes[index] += abs(factor) * norms([gradient])[0]
                parameter.grad = None

    def gradients(self) -> list[Tensor]:
        """With each parameter's own number of elements."""
        pairs = zip(self.tensors, self.complex, strict=True)
        return [torch.complex(t[0::2], t[1::2]) if is_complex else t for t, is_complex in pairs]

    def distances(self, others: Iterable[Tensor | None], factor: float = 1.0) -> Tensor:
        """Per tensor, between `others` and this sum times `factor`."""
        pairs = zip(self.tensors, others, strict=True)
        return norms(a * factor - (0 if b is None else flat(b).to(a)) for a, b in pairs)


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

    def compare(self, got: Sequence[Tensor | None], names: Sequence[str], threshold: float | None) -> tuple[Gap, Gap]:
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
            if scale <= 1 or first.flat.isfinite().all():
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
                (sum(weighted, zero(self.parameters[0].device)) * scale).backward()
                total.absorb(self.parameters, 1 / (scale * ranks))
        except Exception:
            if not optional:
                raise
            failed = 1.0
        self.reset()
        summary = torch.cat([total.magnitudes, torch.tensor([failed], dtype=torch.float64)])
        dist.all_reduce(summary)
        if summary[-1]:
            return None
        dist.all_reduce(total.flat)
        total.magnitudes = summary[:-1]
        return total
