"""The weights, examples and gradients that a cell's exact replay puts aside. The supervisor deletes them."""

import contextlib
import io
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sweepgrad.runtime.modes import without_our_modes

Key = tuple[str | int, ...]  # where in a micro-batch's code a tensor turned up
MicroBatch = dict[Key, Tensor]
IN_NUMPY = (torch.float32, torch.float64, torch.int64, torch.int32, torch.uint8, torch.bool)


@dataclass
class Fetched:
    """One batch of a DataLoader, packed before the script could change it."""

    examples: bytes  # as they went into collate_fn
    batch: bytes  # as it came out


@dataclass
class Share:
    """What one rank had in one update."""

    batches: list[Fetched] = field(default_factory=list)
    micro_batches: list[MicroBatch] = field(default_factory=list)  # one for each backward
    reaches: list[tuple[int, ...]] = field(default_factory=list)  # the optimizers that each of those reached
    sizes: list[int] = field(default_factory=list)  # of each forward's examples
    indices: list[list[int]] = field(default_factory=list)  # of those, where a DataLoader gave them
    is_a_peers: bool = False  # Under tensor parallelism, an earlier rank had the same.

    def for_the_twin(self, joined: int) -> list[list[MicroBatch]]:
        """With several optimizers: for each backward of the twin, the `joined` backwards that it stands for."""
        groups = []
        for kind in set(self.reaches):
            places = [place for place, reached in enumerate(self.reaches) if reached == kind]
            count = len(places) // joined
            groups += [places[first::count] for first in range(count)]
        return [[self.micro_batches[place] for place in group] for group in sorted(groups)]


class _Packer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Bytes are pickled far faster than a tensor. A row of a large tensor would take all of that with it."""
        if not isinstance(value, Tensor) or value.layout != torch.strided:
            return NotImplemented
        if type(value) is Tensor and value.is_cuda and not value.requires_grad:
            return _onto_the_gpu, (value.detach().cpu(),)  # Or else the twin would look for this rank's GPU.
        if (
            type(value) is Tensor
            and value.is_cpu
            and value.dtype in IN_NUMPY
            and not (value.requires_grad or vars(value))
        ):
            # Of a copy, as numpy() would fix the storage's size. An older NumPy cannot read a newer one's pickles.
            array = value.clone(memory_format=torch.contiguous_format).numpy(force=True)
            return _from_bytes, (pickle.PickleBuffer(array.reshape(-1).data), array.dtype.str, array.shape)
        if value.untyped_storage().nbytes() > value.nbytes:
            return value.detach().clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return NotImplemented


def _onto_the_gpu(tensor: Tensor) -> Tensor:
    return tensor.cuda()


def _from_bytes(buffer: bytearray, dtype: str, shape: tuple[int, ...]) -> Tensor:
    return torch.from_numpy(np.frombuffer(buffer, dtype).reshape(shape))


@without_our_modes()
def pack(value: Any) -> bytes:
    buffer = io.BytesIO()
    _Packer(buffer, pickle.HIGHEST_PROTOCOL).dump(value)
    return buffer.getvalue()


class Tape:
    def __init__(self, path: Path, ranks: int) -> None:
        self.path, self.ranks = path, ranks
        self.written = 0  # bytes of examples, by this rank

    def save(self, name: str, value: Any) -> None:
        self.path.mkdir(exist_ok=True)
        with open(self.path / name, "wb") as file:
            _Packer(file, pickle.HIGHEST_PROTOCOL).dump(value)

    def load(self, name: str) -> Any:
        """None if it was not saved."""
        with contextlib.suppress(FileNotFoundError), open(self.path / name, "rb") as file:
            return pickle.load(file)
        return None

    @without_our_modes()
    def save_share(self, step: int, rank: int, share: Share) -> None:
        self.save(f"examples-{step}-{rank}", share)
        self.written += (self.path / f"examples-{step}-{rank}").stat().st_size

    def shares(self, step: int, rank: int | None) -> list[Share]:
        """One rank's, or with None every rank's. Empty unless all of those were saved."""
        found = [self.load(f"examples-{step}-{own}") for own in (range(self.ranks) if rank is None else [rank])]
        return [share for share in found if rank is not None or not share.is_a_peers] if all(found) else []
