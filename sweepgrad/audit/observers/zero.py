"""Read the parameters that DeepSpeed steps through fp32 master copies. No rank is asked for another's part."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from sweepgrad.measure.shards import ranks_of
from sweepgrad.measure.weights import Weight


def is_partitioned(tensor: Tensor) -> bool:
    """By ZeRO 3, which leaves the tensor itself empty outside a forward."""
    return hasattr(tensor, "ds_tensor")


def weights_of(wrapper: Any, parameters: Sequence[Tensor]) -> "Iterator[Copied]":
    """Those that `wrapper`, which DeepSpeed puts around the optimizer, has a master of. It leaves out frozen ones."""
    masters = {} if hasattr(wrapper, "dp_process_group") else _whole_masters(wrapper)
    for parameter in parameters:
        if is_partitioned(parameter) and parameter.requires_grad:
            yield Partition(parameter, wrapper)
        elif id(parameter) in masters:
            yield Whole(parameter, masters[id(parameter)])
        elif hasattr(parameter, "_hp_mapping"):
            yield Fragment(parameter)


def _whole_masters(wrapper: Any) -> dict[int, Tensor]:
    """Without ZeRO, by each parameter's id. A group's masters may be joined into one flat tensor."""
    found: dict[int, Tensor] = {}
    for parameters, group in zip(wrapper.fp16_groups, wrapper.optimizer.param_groups, strict=True):
        masters = group["params"]
        if len(masters) != len(parameters):
            masters = masters[0].detach().split([parameter.numel() for parameter in parameters])
        found |= dict(zip(map(id, parameters), masters, strict=True))
    return found


class Copied(Weight):
    """DeepSpeed unscales, clips and steps one group after another, and frees each one's gradient on the way.

    So the whole gradient never exists as the optimizer gets it. `copy` stands for it while a step runs.
    """

    is_an_engines = True

    def __init__(self, parameter: Tensor) -> None:
        super().__init__(parameter)
        self.copy: Tensor | None = None
        self.is_replaced = False  # by a replay, so the optimizer must get the copy

    def reduced(self) -> Tensor | None:
        """This rank's part of the gradient, as a step begins."""
        raise NotImplementedError

    def part_of(self, whole: Tensor) -> Tensor:
        return whole.detach().reshape(-1)[self.start :][: self.values().numel()]

    def used(self) -> Tensor:
        return self.part_of(self.parameter)

    def gradient(self) -> Tensor | None:
        return self.copy

    def load(self, whole: Tensor) -> None:
        self.values().data.copy_(self.part_of(whole))
        if self.parameter.shape == whole.shape:
            self.parameter.data.copy_(whole)

    def load_gradient(self, whole: Tensor) -> None:
        super().load_gradient(whole)
        self.is_replaced = True


class Whole(Copied):
    """Half precision without ZeRO."""

    def __init__(self, parameter: Tensor, master: Tensor) -> None:
        super().__init__(parameter)
        self.master = master

    def values(self) -> Tensor:
        return self.master.detach().view(-1)

    def reduced(self) -> Tensor | None:
        return self.parameter.grad

    def gradient(self) -> Tensor | None:
        return self.parameter.grad if self.copy is None else self.copy


class Fragment(Copied):
    """ZeRO 1 and 2 join a group's masters and cut that, so a rank may have all of one, a part, or nothing."""

    parameter: Any

    def __init__(self, parameter: Any) -> None:
        super().__init__(parameter)
        self.shared_with = ranks_of(parameter._dp_group)
        self.start = parameter._hp_mapping.lp_fragment_address.start if parameter._hp_mapping else 0

    def values(self) -> Tensor:
        mapping = self.parameter._hp_mapping
        return mapping.hp_fragment.detach() if mapping else torch.zeros(0, device=self.parameter.device)

    def reduced(self) -> Tensor | None:
        if not (mapping := self.parameter._hp_mapping):
            return None
        gradient = mapping.get_lp_grad_fragment(self.parameter._index_in_param_group)
        return self.part_of(gradient) if gradient.numel() == self.size else gradient


class Partition(Copied):
    """ZeRO 3 cuts each parameter into equal parts, and pads the last. A frozen one has no `wrapper`."""

    parameter: Any

    def __init__(self, parameter: Any, wrapper: Any = None) -> None:
        super().__init__(parameter)
        self.wrapper, self.shared_with = wrapper, ranks_of(parameter.ds_process_group)
        each = parameter.ds_tensor.ds_numel
        self.start = min(each * torch.distributed.get_rank(parameter.ds_process_group), self.size)
        self._length = min(each, self.size - self.start)

    @property
    def shape(self) -> torch.Size:
        return self.parameter.ds_shape

    def values(self) -> Tensor:
        if self.wrapper is None:
            return self.used()
        group, offset, _ = self.wrapper.grad_position[self.wrapper.get_param_id(self.parameter)]
        return self.wrapper.fp32_partitioned_groups_flat[group].detach()[offset:][: self._length]

    def used(self) -> Tensor:
        return self.parameter.ds_tensor.detach()[: self._length]

    def reduced(self) -> Tensor | None:
        return self.wrapper.get_local_fp32_grad_for_param(self.parameter)[: self._length]

    def load(self, whole: Tensor) -> None:
        super().load(whole)
        self.used().data.copy_(self.part_of(whole))
