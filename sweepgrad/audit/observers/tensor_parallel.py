"""Read parameters that are split by tensor parallelism, alone or with FSDP. No rank is asked for another's part.

*Peers* are the ranks that share each layer, and so one batch. Each reads its part as a whole tensor with zeros around
it, so the parts add up as FSDP's do. ledger/peers.py then counts the peers as one rank.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from sweepgrad.ledger import Seen
from sweepgrad.measure import shards
from sweepgrad.measure.patching import wrap
from sweepgrad.measure.sketch import sketch_of
from sweepgrad.measure.weights import Weight
from sweepgrad.runtime.shards import local

MOST_CLAIMS = 8


def peers_of(parameter: Any, owner: Any) -> tuple[int, ...]:
    """Along the dimensions of its mesh that are not those of FSDP, its `owner`."""
    ranks = {dist.get_rank()}
    for dimension in range(owner.mesh_info.mesh.ndim if owner else 0, parameter.device_mesh.ndim):
        ranks = _across(ranks, _ranks_along(parameter, dimension))
    return tuple(sorted(ranks))


def _ranks_along(tensor: Any, dimension: int) -> list[int]:
    return dist.get_process_group_ranks(tensor.device_mesh.get_group(dimension))


def _across(some: Any, others: Any) -> set[int]:
    """The block of a mesh that two lines through this rank span."""
    return {one + other - dist.get_rank() for one in some for other in others}


class Split(Weight):
    is_padded = True

    def __init__(self, parameter: Any, owner: Any, peers: tuple[int, ...]) -> None:
        super().__init__(parameter)
        self.owner, self.peers = owner, peers if len(peers) > 1 else ()
        self._fsdp_ndim = owner.mesh_info.mesh.ndim if owner else 0  # the first dimensions of its mesh
        if not all(type(place) in (Shard, Replicate) for place in parameter.placements[self._fsdp_ndim :]):
            raise shards.OtherSharding(f"a parameter with the placements {parameter.placements}")
        cut_over = shards.ranks_of(owner.mesh_info.shard_process_group) if owner else ()
        ranks = _across(peers, cut_over or [dist.get_rank()])
        self.shared_with = tuple(sorted(ranks)) if len(ranks) > 1 else ()

    def name(self, names: dict[int, str]) -> str | None:
        return shards.name_under_fsdp(self.owner, names) if self.owner else super().name(names)

    def holder(self) -> tuple[nn.Module, str] | None:
        return (self.owner._module_info.module, self.owner._module_info.param_name) if self.owner else None

    def dtypes(self) -> list[torch.dtype]:
        return shards.dtypes_under_fsdp(self.owner) if self.owner else super().dtypes()

    def leaf(self) -> Tensor | None:
        return getattr(self.owner, "_unsharded_param", None) if self.owner else self.parameter

    @property
    def _stepped(self) -> Any:
        return self.owner.sharded_param if self.owner else self.parameter

    def stored(self) -> Tensor:
        return local(self._stepped).detach()

    def values(self) -> Tensor:
        return self._padded(self._stepped, self._fsdp_ndim)

    def on_every_peer(self) -> Tensor | None:
        return self.stored() if self._stepped.device_mesh.ndim == self._fsdp_ndim else None

    def gradient(self) -> Tensor | None:
        return None if self._stepped.grad is None else self._padded(self._stepped.grad, self._fsdp_ndim)

    def own(self, gradient: Tensor) -> Tensor:
        """So that the mean over the peers is the whole."""
        return self._padded(gradient, 0) * (len(self.peers) or 1) if isinstance(gradient, DTensor) else gradient

    def load(self, whole: Tensor) -> None:
        _write(self._stepped, whole, self._fsdp_ndim)
        if self.owner and (gathered := self.leaf()) is not None and local(gathered).untyped_storage().size():
            _write(gathered, whole, 0)

    def load_gradient(self, whole: Tensor) -> None:
        if self._stepped.grad is not None:
            _write(self._stepped.grad, whole, self._fsdp_ndim)

    def _padded(self, tensor: Any, fsdp_ndim: int) -> Tensor:
        """Of what all peers hold a copy of, only the first one's counts."""
        own, mesh = local(tensor).detach(), tensor.device_mesh
        whole, share = own.new_zeros(self.shape), 1.0
        if mesh.ndim == fsdp_ndim and self.peers[:1] not in ((), (dist.get_rank(),)):
            return whole
        for dimension, place in list(enumerate(tensor.placements))[fsdp_ndim:]:
            if place.is_replicate() and mesh.get_coordinate()[dimension]:
                return whole
            if place.is_partial("avg"):
                share /= mesh.size(dimension)
        _part(whole, tensor, fsdp_ndim).copy_(own * share)
        return whole


def _part(whole: Tensor, like: Any, fsdp_ndim: int) -> Tensor:
    """A view of what this rank holds of a DTensor. FSDP cuts what tensor parallelism has left."""
    mesh = like.device_mesh
    for dimension in (*range(fsdp_ndim, mesh.ndim), *range(fsdp_ndim)):
        if (axis := getattr(like.placements[dimension], "dim", None)) is not None:
            length = whole.shape[axis]
            each = -(-length // mesh.size(dimension))
            start = min(each * mesh.get_coordinate()[dimension], length)
            whole = whole.narrow(axis, start, min(each, length - start))
    return whole


def _write(tensor: Tensor, whole: Tensor, fsdp_ndim: int) -> None:
    local(tensor).data.copy_(_part(whole, tensor, fsdp_ndim) if isinstance(tensor, DTensor) else whole)


def watch_claims(is_wanted: Callable[[], bool], fact: Callable[..., None]) -> None:
    """Notes the first tensors that the script says are the same on all ranks of a mesh. torch does not check that."""
    claims = 0

    def from_local(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal claims
        result = original(*args, **kwargs)
        is_a_claim = all(place.is_replicate() for place in result.placements) and result.device_mesh.size() > 1
        if is_a_claim and claims < MOST_CLAIMS and torch.is_grad_enabled() and is_wanted():
            claims += 1
            fact(Seen.REPLICATED, [claims, sketch_of(local(result)).tolist()])
        return result

    wrap(DTensor, "from_local", from_local)
    DTensor.from_local = staticmethod(DTensor.from_local)  # type: ignore[method-assign]
