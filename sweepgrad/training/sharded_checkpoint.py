"""FSDP's part of a checkpoint: each rank writes its own shards, through torch.distributed.checkpoint."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed import tensor as distributed
from torch.utils import _pytree as tree


@dataclass(frozen=True)
class Saved:
    """Stands where a DTensor stood. With it, an optimizer's state can be read before that optimizer has any."""

    key: str
    shape: torch.Size
    dtype: torch.dtype
    placements: list[Any]


def save(state: Any, place: Path) -> Any:
    """Writes the DTensors in `state`, and returns the rest. If there are any, every rank must call it."""
    shards: dict[str, Any] = {}

    def take(path: tree.KeyPath, value: Any) -> Any:
        if not isinstance(value, distributed.DTensor):
            return value
        key = ".".join(str(getattr(part, "key", part)) for part in path)
        summed = [distributed.Replicate() if own.is_partial() else own for own in value.placements]
        shards[key] = value.redistribute(placements=summed)
        return Saved(key, value.shape, value.dtype, summed)

    rest = tree.tree_map_with_path(take, state)
    if not shards:
        return state
    from torch.distributed import checkpoint  # It takes a while, and DDP does not need it.

    checkpoint.save(shards, checkpoint_id=place)
    return rest


def load(rest: Any, place: Path, model: nn.Module) -> Any:
    """The state that `save` was given."""
    first, shards = next(model.parameters()), {}
    if not isinstance(first, distributed.DTensor):
        return rest
    from torch.distributed import checkpoint

    def make(saved: Saved) -> torch.Tensor:
        layout: dict[str, Any] = {"device_mesh": first.device_mesh, "placements": saved.placements}
        shards[saved.key] = distributed.empty(saved.shape, dtype=saved.dtype, **layout)
        return shards[saved.key]

    state = tree.tree_map_only(Saved, make, rest)
    checkpoint.load(shards, checkpoint_id=place)
    return state
