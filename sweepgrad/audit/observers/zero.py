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


def weights_of(wrapper: Any, groups: Sequence[Sequence[Tensor]]) -> "Iterator[Copied]":
    """`wrapper` is what DeepSpeed has put around the optimizer that held these. It leaves frozen parameters out."""
    for number, group in enumerate(groups):
        trained = [parameter for parameter in group if parameter.requires_grad]
        masters = wrapper.optimizer.param_groups[number]["params"]
        if any(map(is_partitioned, trained)):
            yield from (Partition(parameter, wrapper) for parameter in trained)
        elif hasattr(wrapper, "real_dp_process_group"):
            yield from (Fragment(parameter, wrapper, number) for parameter in trained)
        elif len(masters) == len(trained):
            yield from map(Whole, trained, masters)
        else:
            yield from map(Whole, trained, masters[0].detach().split([parameter.numel() for parameter in trained]))


class Copied(Weight):
    """DeepSpeed unscales, clips and steps one group after another, and frees each one's gradient on the way.

    So the whole gradient never exists as the optimizer gets it. `copy` stands for it while a step runs.
    """

    def __init__(self, parameter: Tensor) -> None:
        super().__init__(parameter)
        self.copy: Tensor | None = None
        self.is_replaced = False  # by a replay, so the optimizer must get the copy

    def reduced(self, joined: dict[int, Tensor]) -> Tensor | None:
        """This rank's part of the gradient, as a step begins. `joined` keeps each group's for its other weights."""
        raise NotImplementedError

    def part_of(self, whole: Tensor) -> Tensor:
        return whole.detach().reshape(-1)[self.start :][: self.values().numel()]

    def beside(self, masters: Tensor, tensor: Tensor) -> Tensor | None:
        """Its part of a gradient or a moment of these masters. None if its own is not among them."""
        values = self.values()
        offset = (values.data_ptr() - masters.data_ptr()) // masters.element_size()
        if not (values.numel() and 0 <= offset < masters.numel()):
            return None
        return tensor.view(-1)[offset:][: values.numel()] if tensor.shape == masters.shape else tensor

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

    def reduced(self, joined: dict[int, Tensor]) -> Tensor | None:
        return self.parameter.grad

    def gradient(self) -> Tensor | None:
        return self.parameter.grad if self.copy is None else self.copy


class Fragment(Copied):
    """ZeRO 1 and 2 join a group's parameters and cut that, so a rank may have all of one, a part, or nothing."""

    def __init__(self, parameter: Tensor, wrapper: Any, group: int) -> None:
        super().__init__(parameter)
        self.wrapper, self.group, ranks = wrapper, group, wrapper.real_dp_process_group[group]
        (self.masters,) = wrapper.optimizer.param_groups[group]["params"]
        self.shared_with, each = ranks_of(ranks), self.masters.numel()
        offset = int(parameter.storage_offset()) - each * torch.distributed.get_rank(ranks)
        self.start = min(max(0, -offset), self.size)
        self._place = slice(max(0, offset), max(0, offset + self.size))

    def values(self) -> Tensor:
        return self.masters.detach()[self._place]

    def reduced(self, joined: dict[int, Tensor]) -> Tensor | None:
        if self.group not in joined:
            joined[self.group] = self._of_the_group()
        return joined[self.group][self._place]

    def _of_the_group(self) -> Tensor:
        if hasattr(self.wrapper, "fp32_groups_gradient_flat_partition"):  # bf16 that accumulates in fp32
            return self.wrapper.fp32_groups_gradient_flat_partition[self.group]
        if self.wrapper.cpu_offload:
            return self.masters.grad
        return torch.cat([part.reshape(-1) for part in self.wrapper.averaged_gradients[self.group]])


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

    def reduced(self, joined: dict[int, Tensor]) -> Tensor | None:
        return self.wrapper.get_local_fp32_grad_for_param(self.parameter)[: self._length]

    def load(self, whole: Tensor) -> None:
        super().load(whole)
        self.used().data.copy_(self.part_of(whole))
