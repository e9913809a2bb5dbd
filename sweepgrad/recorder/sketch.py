"""A fixed random linear map from one tensor per parameter to a few numbers (a sampled CountSketch)."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from sweepgrad.ledger import Sketch

WIDTH = 61
SAMPLED = 2**17  # elements read per sketch, shared among the tensors, so its cost does not grow with the model


class Sketcher:
    def __init__(self, parameters: Sequence[Tensor], width: int = WIDTH) -> None:
        self.width = width
        most = max(256, SAMPLED // max(1, len(parameters)))
        self.strides = [_stride(p.numel(), most) for p in parameters]
        sizes = [-(-p.numel() // stride) for p, stride in zip(parameters, self.strides, strict=True)]
        padding = -sum(sizes) % width
        device = parameters[0].device if parameters else None
        self._sample = torch.zeros(sum(sizes) + padding, dtype=torch.float64, device=device)
        self._slots = self._sample.split([*sizes, padding])
        # A generator of its own: the run's random numbers must not move.
        signs = torch.from_numpy(np.random.default_rng(0).integers(2, size=len(self._sample)) * 2.0 - 1)
        for part, stride in zip(signs.split([*sizes, padding]), self.strides, strict=False):
            part *= math.sqrt(stride)  # so that a sketch's length estimates the whole tensor's
        self._signs = signs.to(self._sample.device)

    def add(self, index: int, tensor: Tensor) -> None:
        dense = tensor.detach().to_dense() if tensor.is_sparse else tensor.detach()
        sample = dense.reshape(-1)[:: self.strides[index]]
        if sample.is_complex():
            sample = sample.real + sample.imag
        self._slots[index].add_(sample.to(self._sample.device))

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
