"""An update's figures, gathered without a host-device sync per micro-batch or per parameter."""

import functools
import math
from dataclasses import dataclass, field

import torch
from torch.nn.utils import get_total_norm

from sweepgrad.runtime.sums import start_sum
from sweepgrad.runtime.terms import UNNAMED, Counts, Terms
from sweepgrad.training import compiling
from sweepgrad.training.clipper import Clipper
from sweepgrad.training.replica import Replica


@dataclass(frozen=True)
class Measured:
    """One update, as its history row gives it. Norms are unscaled."""

    loss: float
    grad_norm: float
    grad_norm_clipped: float
    rank_grad_norms: list[float]
    clipped: bool
    loss_scale: float
    skipped: bool
    syncs: int
    compiled: bool = False  # Some rank spent time on compiling.
    terms: dict[str, float] = field(default_factory=dict)  # this rank's part of each named term of the loss

    @classmethod
    def of_no_step(cls, ranks: int, loss_scale: float) -> "Measured":
        """For an update with nothing to count on any rank. There is no mean, and so no step."""
        return cls(math.nan, 0.0, 0.0, [0.0] * ranks, clipped=False, loss_scale=loss_scale, skipped=True, syncs=0)


class Figures:
    """What ranks tell each other about an update, in one small collective and one read from the device."""

    def __init__(self, replica: Replica, signals: int) -> None:
        self.replica, self.signals = replica, signals
        self.loss = torch.zeros((), device=replica.group.device)
        self.terms: Terms = {}
        self.attempts = compiling.attempts()
        replica.begin_update()

    def add_loss(self, means: Terms, shares: Counts) -> None:
        for name, mean in means.items():
            self.loss.add_(mean.detach(), alpha=shares[name])
            if name != UNNAMED and shares[name]:
                self.terms[name] = mean.detach().to(self.loss) * shares[name] + self.terms.get(name, 0)

    def exchange(self, clip: Clipper) -> None:
        """Starts to sum one vector: the loss, a norm for each rank, two flags, and who used each parameter."""
        replica, rank_info = self.replica, self.replica.group.rank_info
        used = [float(index in replica.used) for index in range(len(replica.trainable))]
        flags = [self.signals, float(compiling.attempts() > self.attempts)]
        vector = torch.tensor([0.0] * (1 + rank_info.world_size) + flags + used).to(self.loss, non_blocking=True)
        vector[0] = self.loss
        if clip.site == "before_sync" and clip.norm is not None:
            self.own_norm = clip.norm
        else:
            norms = replica.traffic.norms
            norm = torch.linalg.vector_norm(torch.stack(norms)) if norms else get_total_norm(clip.gradients())
            self.own_norm = norm.to(self.loss) / clip.scale
        vector[1 + rank_info.rank] = self.own_norm
        self.summed = functools.cache(replica.stopwatch("communication")(start_sum(vector)))
        if not all(used):
            # In one process an unused parameter has grad=None, and so gets no weight decay. DDP gives it zeros.
            for parameter, users in zip(replica.trainable, self.summed()[-len(used) :].tolist(), strict=True):
                if not users:
                    parameter.grad = None

    def read(self, clip: Clipper, scaler: torch.amp.GradScaler) -> tuple[Measured, int]:
        ranks, zero = self.replica.group.rank_info.world_size, torch.zeros_like(self.loss)
        kept = zero + 1 if clip.kept is None else clip.kept
        if clip.norm is not None:
            before = clip.norm
        else:
            before = self.own_norm if clip.kept is not None or clip.final is None else clip.final
        after = before * kept if clip.final is None else clip.final
        own = [*self.terms.values(), before.to(zero), after.to(zero), kept.to(zero)]
        numbers = torch.cat([torch.stack(own), self.summed()]).tolist()
        terms, numbers = dict(zip(self.terms, numbers, strict=False)), numbers[len(self.terms) :]
        grad_norm, grad_norm_clipped, share_kept, loss, *rest = numbers
        rank_grad_norms, (signals, ranks_that_compiled, *_) = rest[:ranks], rest[ranks:]
        measured = Measured(
            loss=loss,
            grad_norm=grad_norm,
            grad_norm_clipped=grad_norm_clipped,
            rank_grad_norms=rank_grad_norms,
            clipped=share_kept < 1,
            loss_scale=clip.scale,
            skipped=scaler.get_scale() < clip.scale,
            syncs=self.replica.traffic.syncs,
            compiled=ranks_that_compiled > 0,
            terms=terms,
        )
        return measured, int(signals)
