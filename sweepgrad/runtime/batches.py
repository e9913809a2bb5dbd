"""Batches of any shape: tensors, and tuples, lists, mappings and dataclasses of them."""

import copy
import dataclasses
import itertools
import zlib
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

from sweepgrad.task import Task

MOST_PARTS = 64  # of one container, in which objects that hold tensors are looked for


def map_tensors(batch: Any, change: Callable[[Tensor], Any]) -> Any:
    """A copy of the containers, of the same types, with each tensor changed."""
    if isinstance(batch, Tensor):
        return change(batch)
    if isinstance(batch, torch.nn.utils.rnn.PackedSequence):  # Its batch_sizes must stay on the CPU.
        order = map_tensors([batch.sorted_indices, batch.unsorted_indices], change)
        return type(batch)(change(batch.data), batch.batch_sizes, *order)
    if isinstance(batch, Mapping):
        mapped = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        mapped.update({key: map_tensors(value, change) for key, value in batch.items()})
        return mapped
    if isinstance(batch, tuple) and hasattr(batch, "_fields"):
        return type(batch)(*(map_tensors(item, change) for item in batch))
    if type(batch) in (tuple, list):
        return type(batch)(map_tensors(item, change) for item in batch)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        clone = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(clone, field.name, map_tensors(getattr(batch, field.name), change))
        return clone
    return batch


def tensors(batch: Any) -> list[Tensor]:
    if isinstance(batch, Tensor):
        return [batch]
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    elif dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        batch = [getattr(batch, field.name, None) for field in dataclasses.fields(batch)]
    return [tensor for item in batch for tensor in tensors(item)] if isinstance(batch, tuple | list) else []


def tensors_within(batch: Any, depth: int = 2) -> list[Tensor]:
    """Where there are no others, also those that plain objects hold, as a graph library's batches do."""
    if (found := tensors(batch)) or isinstance(batch, type | torch.nn.Module):
        return found
    if isinstance(batch, Mapping | tuple | list):
        parts = batch.values() if isinstance(batch, Mapping) else batch
        return [tensor for part in itertools.islice(parts, MOST_PARTS) for tensor in tensors_within(part, depth)]
    return tensors_within(vars(batch), depth - 1) if depth and hasattr(batch, "__dict__") else []


def fresh(batch: Any, device: torch.device) -> Any:
    """A copy on the device. A loss may change its batch, and the batch is used again by probes and later cells."""
    if hasattr(batch, "to") and not tensors(batch):
        return copy.deepcopy(batch).to(device)
    # A copy to the host that does not block could be read before it has landed.
    return map_tensors(batch, lambda tensor: tensor.to(device, copy=True, non_blocking=device.type == "cuda"))


def digest(batch: Any) -> int:
    result = 0
    for tensor in tensors(batch):
        dense = tensor.detach().to_dense().cpu().contiguous().flatten()
        result = zlib.crc32(dense.view(torch.uint8).numpy().tobytes() if dense.numel() else b"", result)
    return result


def collate(task: Task, examples: list[Any]) -> Any:
    if task.collate is None:
        return torch.utils.data.default_collate(examples)
    return task.collate(map_tensors(examples, lambda tensor: tensor))  # It may pop from its examples.
