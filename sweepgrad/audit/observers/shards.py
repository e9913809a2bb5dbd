"""Read the parameters of FSDP 1 and 2, of which each rank holds a part. No rank is asked for another's."""

import gc
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp._flat_param import FlatParamHandle
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.tensor import DTensor

from sweepgrad.audit.observers import tensor_parallel, zero
from sweepgrad.measure.patching import wrap
from sweepgrad.measure.shards import OtherSharding, Shard, ranks_of
from sweepgrad.measure.trace import plain_name
from sweepgrad.measure.weights import Part, Weight

GATHERED = "_sweepgrad_gathered"


def is_sharded(tensor: Tensor) -> bool:
    is_flattened = hasattr(tensor, "_fsdp_flattened") or hasattr(tensor, "_is_flat_param")
    return isinstance(tensor, DTensor) or is_flattened or zero.is_partitioned(tensor)


def watch() -> None:
    def gather(original: Callable[..., Any], owner: FSDPParam) -> None:
        original(owner)
        vars(owner._unsharded_param)[GATHERED] = True

    wrap(FSDPParam, "init_unsharded_param", gather)


def _is_a_gathered_copy(parameter: Tensor) -> bool:
    """fully_shard puts one in the model during a forward. An optimizer that holds it never moves the model."""
    return GATHERED in vars(parameter)


def weights_of(parameters: Sequence[Tensor], known: Mapping[int, Weight]) -> Iterator[Weight]:
    """An optimizer's parameters as the model's, in its order. FSDP 1 may have joined several into one."""
    owners = cache(_owners)
    peers = cache(lambda: _peers(parameters, owners()))
    for parameter in parameters:
        if _is_a_gathered_copy(parameter):
            continue
        if id(parameter) in known:
            yield known[id(parameter)]
        elif zero.is_partitioned(parameter):
            yield zero.Partition(parameter)
        elif not is_sharded(parameter):
            yield Weight(parameter)
        elif isinstance(owner := owners().get(id(parameter)), FlatParamHandle):
            own: list[Any] = owner.flat_param._params or [parameter] * owner.flat_param._num_params
            yield from (FlatShard(parameter, owner, n) for n, other in enumerate(own) if other is parameter)
        elif owner is None and _was_replaced(parameter, owners().values()):
            continue
        elif not isinstance(parameter, DTensor):
            raise OtherSharding("FSDP 1 over tensor parallelism")
        else:
            yield tensor_parallel.Split(parameter, owner, peers()) if peers() else Shard(parameter, owner)


def _peers(parameters: Sequence[Tensor], owners: dict[int, Any]) -> tuple[int, ...]:
    """Empty without tensor parallelism. What an optimizer does not hold may be split too."""
    of_fsdp = [owner for owner in owners.values() if isinstance(owner, FSDPParam)]
    found = {tensor_parallel.peers_of(owner.sharded_param, owner) for owner in of_fsdp if owner.is_dtensor}
    for parameter in parameters:
        is_split = isinstance(parameter, DTensor) and id(parameter) not in owners and not _is_a_gathered_copy(parameter)
        if is_split and not _was_replaced(parameter, of_fsdp):
            found.add(tensor_parallel.peers_of(parameter, None))
    if len(found) > 1:
        raise OtherSharding("parameters that are split over different ranks, as experts are")
    return found.pop() if found else ()


def _was_replaced(parameter: Tensor, owners: Iterable[Any]) -> bool:
    """It is cut as one of FSDP's own is. `load_state_dict(assign=True)` leaves such behind in an optimizer."""
    own: list[Any] = [owner.sharded_param for owner in owners if isinstance(owner, FSDPParam)]
    return isinstance(parameter, DTensor) and any(
        (one.shape, one.device_mesh, one.placements) == (parameter.shape, parameter.device_mesh, parameter.placements)
        for one in own
    )


def _owners() -> dict[int, Any]:
    found: dict[int, Any] = {}
    for thing in gc.get_objects():
        if issubclass(type(thing), FSDPParam):
            found[id(thing.sharded_param)] = thing
        elif issubclass(type(thing), FlatParamHandle):
            found |= dict.fromkeys(map(id, thing.flat_param._params or [thing.flat_param]), thing)
    return found


def put_together(ranks: Iterable[dict[Any, Part]]) -> dict[Any, Tensor]:
    """Whole tensors, from each rank's shapes, starts and values."""
    whole: dict[Any, Tensor] = {}
    for key, (shape, start, values) in (part for parts in ranks for part in parts.items()):
        if start is None:
            whole[key] = whole[key] + values if key in whole else values
        elif values.shape == shape:
            whole[key] = values
        elif values.numel():
            whole[key] = whole[key] if key in whole else values.new_zeros(shape)
            whole[key].view(-1)[start:][: values.numel()] = values.reshape(-1)
    return whole


class FlatShard(Weight):
    """FSDP 1 joins a module's parameters into one flat tensor, and cuts that."""

    def __init__(self, parameter: Tensor, handle: Any, number: int) -> None:
        super().__init__(parameter)
        self.handle, self.flat, self.number = handle, handle.flat_param, number
        self.shared_with = ranks_of(handle.process_group) if handle.uses_sharded_strategy else ()
        info = self.flat._shard_param_infos[number]
        self.start, self._size = info.intra_param_start_idx or 0, info.numel_in_shard or 0
        self._place = slice(info.offset_in_shard or 0, (info.offset_in_shard or 0) + self._size)
        places = [place for place, padding in enumerate(self.flat._is_padding_mask) if not padding]
        self._offset = sum(self.flat._numels_with_padding[: places[number]])

    @property
    def shape(self) -> torch.Size:
        return self.flat._shapes[self.number]

    def name(self, names: dict[int, str]) -> str | None:
        if self.flat._params:
            return names.get(id(self.parameter)) or plain_name(self.flat._fqns[self.number])
        return names.get(id(self.flat), "").removesuffix("_flat_param") + plain_name(self.flat._fqns[self.number])

    def holder(self) -> tuple[nn.Module, str]:
        info = self.flat._param_infos[self.number]
        return info.module, info.param_name

    def dtypes(self) -> list[torch.dtype]:
        return [self.handle._orig_param_dtype, self.handle._fwd_bwd_param_dtype, self.handle._reduce_dtype]

    def leaf(self) -> Tensor | None:
        return self.flat

    def own(self, gradient: Tensor) -> Tensor:
        return gradient[self._offset :][: self.size]

    def values(self) -> Tensor:
        return getattr(self.flat, "_local_shard", self.flat).detach()[self._place]

    def gradient(self) -> Tensor | None:
        """None while it has not been reduced, as under no_sync."""
        gradient, joined = self.parameter.grad, self.parameter is self.flat
        if gradient is None or gradient.numel() != (self.flat._sharded_size.numel() if joined else self._size):
            return None
        return gradient[self._place] if joined else gradient

    def load(self, whole: Tensor) -> None:
        self.values().data.copy_(whole.reshape(-1)[self.start :][: self._size])
