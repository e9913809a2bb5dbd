"""The clip, wherever a cell puts it."""

import torch
from torch import Tensor
from torch.nn.utils import clip_grad_norm_, get_total_norm

from sweepgrad.runtime.numerics import CLIP_EPSILON
from sweepgrad.runtime.shards import gathered, local
from sweepgrad.spec.cell import Cell
from sweepgrad.training.replica import Replica


class Clipper:
    """Clips at the one site that the cell names, and keeps the norm that the clip saw."""

    def __init__(self, cell: Cell, replica: Replica, optimizer: torch.optim.Optimizer, scale: float) -> None:
        self.site, self.max_norm, self.scale, self.replica = cell.clip, cell.max_norm, scale, replica
        self.parameters = [p for group in optimizer.param_groups for p in group["params"]]
        self.carried = scale  # the loss scale that the gradients carry now
        self.norm: Tensor | None = None  # unscaled
        self.kept: Tensor | None = None  # the smallest share of a gradient that a clip left
        self.final: Tensor | None = None  # the unscaled norm at the optimizer, unless the clip is still to come
        replica.traffic.on_bucket = self._bucket if cell.clip == "each_bucket" else None

    def gradients(self) -> list[Tensor]:
        return [p.grad for p in self.replica.holders(self.parameters) if p.grad is not None]

    def at(self, site: str, times: int = 1, allow_for_scale: bool = True) -> None:
        if site == self.site and self.gradients():
            threshold = self.max_norm * times * (self.carried if allow_for_scale else 1)
            holders = self.replica.holders(self.parameters)
            if site == "each_shard":  # deliberate fault
                norm = get_total_norm([local(gradient) for gradient in self.gradients()])
                torch.nn.utils.clip_grads_with_norm_(holders, threshold, norm)
                self.final = gathered(get_total_norm(self.gradients()))
            else:
                norm = gathered(clip_grad_norm_(holders, threshold))
            self.norm = norm / self.carried
            self._keep(threshold, norm)

    def unscaled(self) -> None:
        self.carried = 1.0
        if self.site not in ("after_sync", "each_shard"):
            self.final = gathered(get_total_norm(self.gradients()))

    def _bucket(self, gradient: Tensor, norm: Tensor) -> None:  # deliberate fault
        gradient.mul_(self._keep(self.max_norm * self.scale, norm))

    def _keep(self, threshold: float, norm: Tensor) -> Tensor:
        kept = (threshold / (norm + CLIP_EPSILON)).clamp(max=1.0)
        self.kept = kept if self.kept is None else torch.minimum(self.kept, kept)
        return kept
