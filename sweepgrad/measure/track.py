"""What the recorder keeps for one optimizer: its parameters, and what has happened since its last step."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from sweepgrad.ledger import Backward, Clip, Mark, Sketch
from sweepgrad.measure.sketch import WIDTH, Sketcher
from sweepgrad.measure.weights import Weight
from sweepgrad.runtime.modes import without_our_modes


def sketch_of_values(weights: Sequence[Weight]) -> Sketch | None:
    """None if this rank does not hold them all."""
    if not weights or any(weight.shared_with for weight in weights):
        return None
    values = [weight.values() for weight in weights]
    return Sketcher.of(values)(values)


class Track:
    def __init__(self, number: int = 0) -> None:
        self.number, self.step = number, 0
        self.weights: list[Weight] = []
        self.sketcher: Sketcher | None = None
        self.events: list[Backward | Clip | Mark] = []
        self.scale = 1.0  # the loss scale that its gradients carry now
        self.epsilon = 0.0  # of the coarsest type that they were summed in
        self.shared_with: tuple[int, ...] = ()
        self.peers: tuple[int, ...] = ()
        self.reached = False  # by the running backward
        self.ever_reached: set[Weight] = set()
        self.last_update: float | None = None
        self._hooks: dict[int, tuple[Tensor, torch.utils.hooks.RemovableHandle]] = {}

    def watch(self, weights: Sequence[Weight], sketcher: Sketcher) -> None:
        self.unhook()
        self.weights, self.sketcher = list(weights), sketcher
        self.shared_with = max((weight.shared_with for weight in weights), key=len, default=())
        self.peers = max((weight.peers for weight in weights), key=len, default=())
        kinds = {kind for weight in weights if weight.parameter.requires_grad for kind in weight.dtypes()}
        self.epsilon = max((torch.finfo(kind).eps for kind in kinds), default=0.0)

    @without_our_modes()
    def hook(self, on_gradient: Callable[..., None]) -> None:
        """Before each backward, since a parameter may have been unfrozen. `on_gradient` gets the index too."""
        for index, weight in enumerate(self.weights):
            leaf = weight.leaf()
            if leaf is not None and leaf.requires_grad and self._hooks.get(index, (None,))[0] is not leaf:
                self._hooks[index] = leaf, leaf.register_hook(lambda g, index=index: on_gradient(self, index, g))

    def unhook(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1][1].remove()

    @property
    def backwards(self) -> int:
        return sum(isinstance(event, Backward) for event in self.events)

    def gradients(self) -> list[Tensor]:
        """The dense ones."""
        return [g for weight in self.weights if (g := weight.gradient()) is not None and not g.is_sparse]

    @without_our_modes()
    def sketch(self, what: str, unreduced: bool = False) -> Sketch:
        """Of a Weight's `values`, `used`, `gradient` or `accumulated`. If some are sharded, it is the sketch of this
        rank's shards followed by that of the rest, and ledger/shards.py puts the ranks' together.
        """
        if self.sketcher is None:
            return np.zeros(WIDTH)
        halves = []
        for sharded in (True, False) if self.shared_with else (False,):
            for index, weight in enumerate(self.weights):
                if bool(weight.shared_with) == sharded and (tensor := getattr(weight, what)()) is not None:
                    self.sketcher.add(index, tensor, weight.start)
                if unreduced and not sharded and (tensor := weight.unreduced()) is not None:
                    self.sketcher.add(index, tensor)
            halves.append(self.sketcher.take())
        return np.concatenate(halves)

    @without_our_modes()
    def norm(self) -> float:
        """Of the gradient. If it is sharded, the squares of the ranks' norms add up to the square of the whole's."""
        parts: dict[bool, list[Tensor]] = {True: [], False: []}
        for weight in self.weights:
            if (gradient := weight.gradient()) is not None and not gradient.is_sparse:
                parts[bool(weight.shared_with)].append(_norm(gradient) if weight.is_padded else gradient)
        shards, rest = (float(torch.nn.utils.get_total_norm(part)) for part in parts.values())
        return math.hypot(shards, rest / math.sqrt(len(self.shared_with) or 1))

    def mark(self, what: str, site: Callable[[], str | None]) -> None:
        last = self.events[-1] if self.events else None
        if not (isinstance(last, Mark) and last.what == what):
            self.events.append(Mark(what, site()))


def _norm(tensor: Tensor) -> Tensor:
    return torch.linalg.vector_norm(tensor.float())
