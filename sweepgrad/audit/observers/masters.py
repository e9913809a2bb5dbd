"""Pair an optimizer's fp32 master weights with the model's own, to which the backward gives the gradient."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sweepgrad.measure.weights import Weight

ROUNDING = (2**-7, 1e-7)  # relative, of bf16; absolute, of fp16 near zero


class Mastered(Weight):
    """A parameter of the model. Its master may be a part of a flat tensor.

    A script copies or adds the gradient to the master's, after each backward or only before the step. Many never clear
    the master's, so it counts only once it has been written to again.
    """

    def __init__(self, master: Tensor, offset: int, model: Tensor) -> None:
        super().__init__(master)
        self.offset, self.model = offset, model
        self._used: tuple[Tensor, int] | None = None

    @property
    def shape(self) -> torch.Size:
        return self.model.shape

    def _part(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.shape == self.shape else tensor.reshape(-1)[self.offset :][: self.size].view(self.shape)

    def name(self, names: dict[int, str]) -> str | None:
        return names.get(id(self.model))

    def dtypes(self) -> list[torch.dtype]:
        return [self.model.dtype]

    def leaf(self) -> Tensor | None:
        return self.model

    def values(self) -> Tensor:
        return self._part(self.parameter.detach())

    def load(self, whole: Tensor) -> None:
        self.values().data.copy_(whole)

    def used(self) -> Tensor:
        return self.model.detach()

    def _handed_over(self) -> Tensor | None:
        if self.parameter.grad is None:
            return None
        part = self._part(self.parameter.grad)
        return None if (self._used and _digest(part) == self._used[1]) or not part.any() else part

    def accumulated(self) -> Tensor | None:
        """A script that moves each backward's gradient to the master clears the model's. One that copies does not."""
        own, master = self.model.grad, self._handed_over()
        return master if own is None or (master is not None and not own.any()) else own

    def gradient(self) -> Tensor | None:
        master = self._handed_over()
        return self.model.grad if master is None else master

    def stepped(self) -> None:
        gradient = self.parameter.grad
        self._used = None if gradient is None else (gradient, _digest(self._part(gradient)))


def _digest(tensor: Tensor) -> int:
    return hash(tensor.detach().reshape(-1)[:: tensor.numel() // 256 | 1].double().cpu().numpy().tobytes())


def pair(master: Tensor, unheld: list[Tensor]) -> list[Mastered]:
    """The parameters whose values, one after another, make up `master`; they are taken out of `unheld`.

    Among those with equal values, such as biases of zero, the model's order decides.
    """
    flat, left, found, offset = master.detach().reshape(-1), list(unheld), [], 0
    left.sort(key=lambda parameter: parameter.shape != master.shape)
    while offset < len(flat):
        place = next((n for n, parameter in enumerate(left) if _begins_with(flat[offset:], parameter)), None)
        if place is None:
            return []
        found.append(Mastered(master, offset, left.pop(place)))
        offset += found[-1].size
    unheld[:] = _without(unheld, [weight.model for weight in found])
    return found


def _begins_with(flat: Tensor, parameter: Tensor) -> bool:
    size = parameter.numel()
    head = parameter.detach().reshape(-1)[:1024]
    return 0 < size <= len(flat) and torch.allclose(head.to(flat), flat[: len(head)], *ROUNDING)


def _without(tensors: Sequence[Tensor], others: Sequence[Tensor]) -> list[Tensor]:
    gone = set(map(id, others))
    return [tensor for tensor in tensors if id(tensor) not in gone]
