"""Watch a script's forwards: the examples that went in, the precision, batch statistics and random draws."""

import functools
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sweepgrad.audit.observers.loaders import Batch, Loaders, content_of, row_hashes
from sweepgrad.ledger import Piece
from sweepgrad.recorder.patching import wrap
from sweepgrad.recorder.recorder import Recorder
from sweepgrad.runtime import randomness
from sweepgrad.runtime.batches import tensors_within

PRECISIONS = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16", torch.float64: "fp64"}
CLOSE_LOOK = 2  # The slower checks run in this many updates, from the first.


@dataclass
class Forward:
    number: int
    module: int
    content: int
    piece: Piece
    claimed: bool = False


class Forwards:
    def __init__(
        self, recorder: Recorder, loaders: Loaders, fact: Callable[..., None], begin: Callable[[bool], None]
    ) -> None:
        """`begin` is called before each outermost forward, with whether it records gradients."""
        self.recorder, self.loaders, self.fact, self.begin = recorder, loaders, fact, begin
        self._depth = self._number = 0
        self._thread = threading.get_ident()
        self._reached: list[Forward] = []  # the forwards that the running backward has passed through
        self._running: Forward | None = None
        self._seen_any = False
        wrap(nn.Module, "_call_impl", self._call)

    def _call(self, original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self.recorder.in_backward or threading.get_ident() != self._thread or torch.jit.is_tracing():
            return original(module, *args, **kwargs)
        if self.recorder.step < CLOSE_LOOK and torch.is_grad_enabled():
            self._look_at(module)
        forward = None
        if self._depth == 0 and next(module.parameters(), None) is not None:
            self.begin(torch.is_grad_enabled())
            forward = self._describe(module, tensors_within([args, kwargs])) if torch.is_grad_enabled() else None
            self._running = forward
        before = self._random_state(module) if forward else None
        self._depth += 1
        try:
            output = original(module, *args, **kwargs)
        finally:
            self._depth -= 1
            self._running = self._running if self._depth else None
        if forward:
            self._finish(forward, module, before, [t for t in tensors_within(output) if t.requires_grad])
        return output

    def _look_at(self, module: nn.Module) -> None:
        weight = dict(module._parameters.items()).get("weight")
        if weight is not None and not nn.parameter.is_lazy(weight) and weight.dim() > 1:
            kind = weight.device.type
            cast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
            self.fact("precision", PRECISIONS.get(torch.get_autocast_dtype(kind) if cast else weight.dtype, "other"))
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and (module.training or module.running_mean is None):
            self.fact("batch_norm", type(module).__name__)
        if isinstance(module, nn.DataParallel):
            self.fact("data_parallel")

    def _describe(self, module: nn.Module, inputs: list[Tensor]) -> Forward | None:
        first = _examples_among([tensor for tensor in inputs if tensor.dim() and not tensor.is_nested])
        if first is None or first.grad_fn is not None or torch._C._functorch.is_functorch_wrapped_tensor(first):
            return None  # Its input was computed by other layers, so it is not the batch.
        self._number += 1
        return Forward(self._number, id(module), content_of(first), Piece(list(first.shape), row_hashes(first)))

    def _random_state(self, module: nn.Module) -> tuple[int, ...] | None:
        if self.recorder.step >= CLOSE_LOOK:
            return None
        homes = [vars(sys.modules["__main__"]), *map(vars, module.modules())]
        values = [value for home in homes for value in list(home.values())]
        own = [value.get_state().numpy().tobytes() for value in values if isinstance(value, torch.Generator)]
        others = [repr(value.bit_generator.state) for value in values if isinstance(value, np.random.Generator)]
        in_torch, outside = randomness.state()
        return in_torch, hash((outside, *others)), hash(tuple(own))

    def _finish(
        self, forward: Forward, module: nn.Module, before: tuple[int, ...] | None, outputs: list[Tensor]
    ) -> None:
        if before is not None and (after := self._random_state(module)) != before:
            self.fact("random")
            forward.piece.random_state = before[0] if after and after[0] != before[0] else None
            if after and after[1] != before[1]:
                self.fact("random_outside_torch")
        rows = next((t for t in outputs if t.dim() and len(t) == forward.piece.shape[0] and t.numel()), None)
        if before is not None and rows is not None and rows.is_floating_point() and not rows.is_sparse:
            forward.piece.outputs = rows.detach().reshape(len(rows), -1)[:, 0].tolist()
        for output in outputs:
            if output.grad_fn is not None:
                output.register_hook(functools.partial(self._reach, forward))

    def _reach(self, forward: Forward, gradient: Tensor) -> None:
        if self.recorder.in_backward and not forward.claimed:
            forward.claimed = True
            self._reached.append(forward)

    def pieces(self, squares: set[int]) -> list[Piece]:
        """The micro-batches whose loss the last backward started from. `squares` is from graph.square_sides."""
        if self._running and not self._running.claimed:  # backward() was called inside the forward.
            self._running.claimed = True
            self._reached.append(self._running)
        reached, self._reached = sorted(self._reached, key=lambda forward: forward.number), []
        pieces: list[Piece] = []
        batches: list[Batch | None] = []
        for forward in (forward for forward in reached if forward.module == reached[0].module):
            batch, piece = self.loaders.claim(forward.content, forward.piece.shape, guess=not pieces), forward.piece
            # A second forward is more examples only if it is another batch, and not another view of the same.
            if pieces and (batch is None or any(batch is other for other in batches)):
                continue
            pieces.append(_completed(piece, batch, squares))
            batches.append(batch)
        self._seen_any |= bool(pieces)
        if not self._seen_any and (batch := self.loaders.guess()):  # No module, or one that takes no tensor.
            return [_completed(Piece([batch.size], batch.rows or batch.indices or []), batch, squares)]
        return pieces


def _completed(piece: Piece, batch: Batch | None, squares: set[int]) -> Piece:
    if batch is not None:
        piece.size, piece.epoch, piece.indices = batch.size, batch.epoch.number, batch.indices
        piece.labels, piece.contents = batch.labels, batch.rows
    piece.square = any(side > 1 and side % (piece.size or piece.shape[0] or 1) == 0 for side in squares)
    return piece


def _examples_among(inputs: list[Tensor]) -> Tensor | None:
    """The first input, unless that is one number for each example, such as a time step, and a richer one follows."""
    if not inputs or inputs[0].numel() > len(inputs[0]):
        return next(iter(inputs), None)
    rich = (t for t in inputs if len(t) == len(inputs[0]) < t.numel() and t.grad_fn is None)
    return next(rich, inputs[0])
