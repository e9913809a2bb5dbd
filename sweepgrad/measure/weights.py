"""One parameter of a model, as the recorder reads it, wherever its values and gradients are kept."""

import math

import torch
from torch import Tensor, nn

Part = tuple[torch.Size, int | None, Tensor]  # the whole's shape, the part's start unless it is padded, and its values


class Weight:
    """An ordinary parameter. shards.py and audit/observers/ have sharded ones, and those with a master copy."""

    start = 0  # where this rank's part begins in the flattened whole
    shared_with: tuple[int, ...] = ()  # the ranks whose parts make up the whole, if it is sharded
    peers: tuple[int, ...] = ()  # those of them that share one batch too, under tensor parallelism
    is_padded = False  # Its part is read as a whole tensor, with zeros for the other ranks' parts.

    def __init__(self, parameter: Tensor) -> None:
        self.parameter = parameter  # what the optimizer holds

    @property
    def shape(self) -> torch.Size:
        return self.parameter.shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def built(self) -> bool:
        return not nn.parameter.is_lazy(self.parameter)

    def name(self, names: dict[int, str]) -> str | None:
        """`names` are those of the model's own tensors, by id."""
        return names.get(id(self.parameter))

    def holder(self) -> tuple[nn.Module, str] | None:
        """Its module and its name there, if that module may hold another tensor in its place."""
        return None

    def dtypes(self) -> list[torch.dtype]:
        """That its gradient is summed in."""
        return [self.parameter.dtype]

    def leaf(self) -> Tensor | None:
        """The tensor that a backward reaches."""
        return self.parameter

    def own(self, gradient: Tensor) -> Tensor:
        """This parameter's whole gradient, from that of the leaf."""
        return gradient

    def values(self) -> Tensor:
        return self.parameter.detach()

    def stored(self) -> Tensor:
        """The values with no padding. Writing to them changes the parameter."""
        return self.values()

    def placed(self, part: Tensor) -> "Part":
        return self.shape, None if self.is_padded else self.start, part.cpu()

    def used(self) -> Tensor:
        """The values that a forward uses."""
        return self.values()

    def accumulated(self) -> Tensor | None:
        """The sum of the backwards so far."""
        return self.gradient()

    def gradient(self) -> Tensor | None:
        """What a clip or a step would get."""
        return self.parameter.grad

    def unreduced(self) -> Tensor | None:
        """This rank's own whole gradient, where FSDP keeps that beside the shard's and a clip can reach it."""
        return None

    def on_every_peer(self) -> Tensor | None:
        """Its shard, if FSDP alone cuts it and so the peers must hold the same."""
        return None

    def stepped(self) -> None:
        """Is called once the optimizer has used the gradient."""

    def load(self, whole: Tensor) -> None:
        if self.parameter.layout == torch.strided:
            self.parameter.data.copy_(whole)

    def load_gradient(self, whole: Tensor) -> None:
        own = self.gradient()
        if own is not None and own.layout == torch.strided:
            own.data.copy_(whole.reshape(-1)[self.start :][: own.numel()].view(own.shape))
