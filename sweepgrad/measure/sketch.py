"""A fixed random linear map from one tensor per parameter to a few numbers (a sampled CountSketch)."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from sweepgrad.ledger import Sketch
from sweepgrad.runtime.modes import past_the_modes

WIDTH, WIDE = 61, 4093
SAMPLED = 2**17  # elements read per sketch, shared among the tensors, so its cost does not grow with the model
EACH = 19  # numbers in the sketch of a single tensor
ROWS = 2**14  # of that many elements, read at once
STRIDE = 7919  # rows of SIGNS between two blocks' first. A prime, so that no two begin alike.
SIGNS = np.random.default_rng(0).integers(2, size=(2 * ROWS, EACH)) * 2.0 - 1  # made once, before ranks are forked
ONES = np.ones(ROWS)  # A product with them sums columns three times as fast as sum() does.


class Sketcher:
    def __init__(self, elements: Sequence[int], device: torch.device | None, width: int = WIDTH) -> None:
        """`elements`: of each tensor."""
        self.width = width
        most = max(256, SAMPLED // max(1, len(elements)))
        self.strides = [_stride(count, most) for count in elements]
        sizes = [-(-count // stride) for count, stride in zip(elements, self.strides, strict=True)]
        padding = -sum(sizes) % width
        self._sample = torch.zeros(sum(sizes) + padding, dtype=torch.float64, device=device)
        self._slots = self._sample.split([*sizes, padding])
        # A generator of its own: the run's random numbers must not move.
        signs = torch.from_numpy(np.random.default_rng(0).integers(2, size=len(self._sample)) * 2.0 - 1)
        for part, stride in zip(signs.split([*sizes, padding]), self.strides, strict=False):
            part *= math.sqrt(stride)  # so that a sketch's length estimates the whole tensor's
        self._signs = signs.to(self._sample.device)

    @classmethod
    def of(cls, tensors: Sequence[Tensor], width: int = WIDTH) -> "Sketcher":
        return cls([tensor.numel() for tensor in tensors], tensors[0].device if tensors else None, width)

    def add(self, index: int, tensor: Tensor, start: int = 0) -> None:
        """`tensor` may be a part of the flattened whole, which begins at `start`."""
        dense, stride = tensor.detach().to_dense() if tensor.is_sparse else tensor.detach(), self.strides[index]
        sample, slot = dense.reshape(-1)[-start % stride :: stride], self._slots[index]
        if sample.is_complex():
            sample = sample.real + sample.imag
        slot = slot if len(sample) == len(slot) else slot[-(-start // stride) :][: len(sample)]
        slot.add_(sample if sample.is_cpu and slot.is_cpu else sample.to(slot.device))

    def take(self) -> Sketch:
        """The sketch of all that was added since the last take."""
        sketch = self._sample.mul_(self._signs).view(-1, self.width).sum(0).cpu().numpy()
        self._sample.zero_()
        return sketch

    def __call__(self, tensors: Iterable[Tensor | None]) -> Sketch:
        for index, tensor in enumerate(tensors):
            if tensor is not None:
                self.add(index, tensor)
        return self.take()


def _stride(size: int, most: int) -> int:
    """Coprime to the size, so that the sample does not keep to one column."""
    stride = max(1, -(-size // most))
    while size and math.gcd(stride, size) != 1:
        stride += 1
    return stride


@past_the_modes
def sketch_of(tensor: Tensor) -> Sketch:
    """EACH numbers that depend on every element of one tensor. A tensor of no more than that is kept exactly."""
    dense = tensor.detach().to_dense() if tensor.is_sparse else tensor.detach()
    flat = (dense.real + dense.imag if dense.is_complex() else dense).reshape(-1)
    sketch, size = np.zeros(EACH), flat.numel()
    with np.errstate(invalid="ignore"):  # after an overflow
        for number, start in enumerate(range(0, size, EACH * ROWS)):
            part = flat[start : start + EACH * ROWS] if size > EACH * ROWS else flat
            # Of a copy: numpy() forbids resizing a storage ever after, and FSDP frees its own that way.
            block = (part.clone() if part.dtype == torch.float64 else part.double()).numpy(force=True)
            block *= SIGNS[number * STRIDE % ROWS :].reshape(-1)[: len(block)]
            rows, rest = divmod(len(block), EACH)
            sketch += ONES[:rows] @ block[: rows * EACH].reshape(rows, EACH)
            sketch[:rest] += block[rows * EACH :]
    return sketch


@functools.cache
def _signs(device: torch.device) -> Tensor:
    return torch.from_numpy(SIGNS).to(device)


class SketchOfEach(Sketcher):
    """A sketch of each parameter, side by side. It reads every element, so it reads nothing unless it is `on`."""

    def __init__(self, elements: Sequence[int], device: torch.device | None) -> None:
        self.on = False
        self._sums = np.zeros((len(elements), EACH))

    def add(self, index: int, tensor: Tensor, start: int = 0) -> None:
        if self.on:
            placed = torch.nn.functional.pad(tensor.detach().reshape(-1), (start, 0)) if start else tensor
            with np.errstate(invalid="ignore"):
                self._sums[index] += sketch_of(placed)

    def take(self) -> Sketch:
        sketch, self._sums = self._sums.reshape(-1), np.zeros_like(self._sums)
        return sketch


class WideSketch:
    """WIDE numbers that depend on every element of some tensors, and keep their length to about one percent."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._starts = [0, *itertools.accumulate(t.numel() * (1 + t.is_complex()) for t in tensors)]
        self._sums = torch.zeros(WIDE, dtype=torch.float64, device=tensors[0].device)

    @past_the_modes
    def add(self, index: int, flat: Tensor) -> None:
        signs, start = _signs(flat.device).flatten(), self._starts[index]
        for block in flat.split(len(signs) // 2):
            signed = block * signs[start * STRIDE % (len(signs) // 2) :][: len(block)]
            rows = torch.nn.functional.pad(signed, (start % WIDE, -(start + len(block)) % WIDE))
            self._sums += rows.view(-1, WIDE).sum(0).to(self._sums.device)
            start += len(block) + WIDE  # the next place in the row, and other signs

    @past_the_modes
    def take(self) -> Sketch:
        sketch = self._sums.cpu().numpy().copy()
        self._sums.zero_()
        return sketch
