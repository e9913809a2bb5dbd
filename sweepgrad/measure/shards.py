"""A parameter under fully_shard, of which each rank holds a part. No rank is asked for another's."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sweepgrad.measure.trace import plain_name
from sweepgrad.measure.weights import Weight


class OtherSharding(Exception):
    """Its text says what the script does."""


def ranks_of(group: Any) -> tuple[int, ...]:
    ranks = tuple(dist.get_process_group_ranks(group))
    return ranks if len(ranks) > 1 else ()


def name_under_fsdp(owner: Any, names: dict[int, str]) -> str | None:
    if own := owner._param_fqn:  # None if it was unsharded before the first forward
        return plain_name(own)
    return names.get(id(owner.sharded_param)) or names.get(id(getattr(owner, "_unsharded_param", None)))


def dtypes_under_fsdp(owner: Any) -> list[torch.dtype]:
    return list(filter(None, [owner.sharded_param.dtype, owner.mp_policy.param_dtype, owner.mp_policy.reduce_dtype]))


class Shard(Weight):
    """FSDP 2 cuts each parameter along its first dimension."""

    def __init__(self, parameter: Tensor, owner: Any) -> None:
        super().__init__(parameter)
        info, self.owner = owner.mesh_info, owner
        if owner.fsdp_placement.dim != 0:
            raise OtherSharding("shards along another dimension than the first")
        self.shared_with = ranks_of(info.shard_process_group)
        rows = -(-self.shape[0] // info.shard_mesh_size)
        self.start = min(rows * info.shard_mesh_rank, self.shape[0]) * (self.size // max(1, self.shape[0]))

    def name(self, names: dict[int, str]) -> str | None:
        return name_under_fsdp(self.owner, names)

    def holder(self) -> tuple[nn.Module, str]:
        return self.owner._module_info.module, self.owner._module_info.param_name

    def dtypes(self) -> list[torch.dtype]:
        return dtypes_under_fsdp(self.owner)

    def leaf(self) -> Tensor | None:
        return getattr(self.owner, "_unsharded_param", None)

    def values(self) -> Tensor:
        return self.owner.sharded_param._local_tensor.detach()

    def gradient(self) -> Tensor | None:
        gradient = self.owner.sharded_param.grad
        return None if gradient is None else gradient._local_tensor

    def load(self, whole: Tensor) -> None:
        own = self.values()
        own.data.copy_(whole.reshape(-1)[self.start :][: own.numel()].view(own.shape))
        if (gathered := self.leaf()) is not None and gathered.untyped_storage().size():
            gathered.data.copy_(whole)
