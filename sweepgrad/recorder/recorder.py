"""Watches torch from outside a training loop and writes a ledger row for each update.

It only reads: it changes no number and starts no collective. `wiring.install` connects it to torch.
"""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from sweepgrad.ledger import Backward, Clip, Mark, Row, Sketch, Term
from sweepgrad.recorder.patching import user_site
from sweepgrad.recorder.sketch import WIDTH, Sketcher

Call = Callable[..., Any]


class Recorder:
    """Active inside `with`. `on_backward` may call `watch`, and `on_gradient` may add to the event.

    An optimizer may sync or clip, and then call another optimizer's step. `on_row` then gets the same update again,
    and the later row replaces the earlier.
    """

    active: ClassVar[Recorder | None] = None

    def __init__(
        self,
        on_row: Callable[[Row, torch.optim.Optimizer], None],
        on_backward: Callable[[Any], None] = lambda roots: None,
        on_gradient: Callable[[Backward], None] = lambda event: None,
        site: Callable[[], str | None] = user_site,
    ) -> None:
        self.on_row, self.on_backward, self.on_gradient, self.site = on_row, on_backward, on_gradient, site
        self.parameters: list[Tensor] = []
        self.sketcher: Sketcher | None = None
        self.events: list[Backward | Clip | Mark] = []
        self.step = 0
        self.in_backward = False
        self._hooks: dict[int, Any] = {}
        self._terms: list[tuple[int, Term]] = []
        self._losses = 0
        self._scale = 1.0  # the loss scale that the gradients carry now
        self._epsilon = 0.0
        self._ddp: DistributedDataParallel | None = None
        self._will_sync = False
        self._bucket: tuple[int, float] | None = None  # size and norm, while a communication hook runs
        self._bucket_clips: list[Clip] = []
        self._last_update: float | None = None
        self._latest: tuple[int, Row, Any] | None = None  # the outermost step's number, its row and its optimizer
        self._outer_steps = 0

    def __enter__(self) -> Recorder:
        Recorder.active = self
        return self

    def __exit__(self, *_: object) -> None:
        Recorder.active = None
        self._unhook()

    def _unhook(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()

    def watch(self, parameters: Sequence[Tensor], sketcher: Sketcher | None = None) -> None:
        self._unhook()
        self.parameters, self.sketcher = list(parameters), sketcher or Sketcher(parameters)
        kinds = {p.dtype for p in parameters if p.requires_grad}
        self._epsilon = max((torch.finfo(kind).eps for kind in kinds), default=0.0)

    def watch_loss(self, loss: Tensor, describe: Callable[[Tensor], Term]) -> None:
        """`describe` gets the gradient that reaches this loss, which is its weight, without the loss scale."""
        self._losses += 1
        order = self._losses

        def note(gradient: Tensor | None) -> None:
            if self.in_backward and gradient is not None:
                term = describe(gradient.detach().double() / self._scale)
                term.epsilon = torch.finfo(gradient.dtype).eps
                self._terms.append((order, term))

        loss.register_hook(note)

    def held(self) -> Sketch:
        return self.sketcher(p.grad for p in self.parameters) if self.sketcher else np.zeros(WIDTH)

    def weights(self) -> Sketch:
        return self.sketcher(self.parameters) if self.sketcher else np.zeros(WIDTH)

    def _own_gradient(self, index: int, gradient: Tensor | None) -> None:
        if self.in_backward and self.sketcher and gradient is not None:
            self.sketcher.add(index, gradient)

    def backward(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        if self.in_backward:  # reentrant checkpointing
            return original(*args, **kwargs)
        self.on_backward(args[0] if args else kwargs["tensors"])
        for index, parameter in enumerate(self.parameters):
            if index not in self._hooks and parameter.requires_grad:
                self._hooks[index] = parameter.register_hook(functools.partial(self._own_gradient, index))
        before = self.held()
        self.in_backward = True
        try:
            result = original(*args, **kwargs)
        finally:
            self.in_backward = False
            own = self.sketcher.take() if self.sketcher else np.zeros(WIDTH)
        event = Backward(
            before=before,
            own=own,
            after=self.held(),
            scale=self._scale,
            synced=self._will_sync,
            inside_no_sync=self._ddp is not None and not self._ddp.require_backward_grad_sync,
            terms=[term for _, term in sorted(self._terms, key=lambda pair: pair[0])],
            site=self.site(),
        )
        self.on_gradient(event)
        self.events += [event, *self._bucket_clips]
        self._terms, self._bucket_clips, self._will_sync = [], [], False
        return result

    def ddp_forward(self, original: Call, ddp: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():  # DDP decides here, not in the backward, whether to sync.
            self._ddp, self._will_sync = ddp, ddp.require_backward_grad_sync
        return original(ddp, *args, **kwargs)

    def clip_norm(self, original: Call, parameters: Any, max_norm: float, total_norm: Tensor, *a: Any, **k: Any) -> Any:
        before = self.held()
        result = original(parameters, max_norm, total_norm, *a, **k)
        self.events.append(
            Clip(before, self.held(), self._scale, float(max_norm), float(total_norm), "norm", self.site())
        )
        return result

    def clip_value(self, original: Call, parameters: Any, clip_value: float, *args: Any, **kwargs: Any) -> Any:
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        before = self.held()
        largest = float(torch.nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None], math.inf))
        result = original(parameters, clip_value, *args, **kwargs)
        self.events.append(Clip(before, self.held(), self._scale, float(clip_value), largest, "value", self.site()))
        return result

    def communication_hook(self, hook: Call, state: Any, bucket: Any) -> Any:
        self._bucket = (bucket.buffer().numel(), _norm(bucket.buffer()))
        try:
            return hook(state, bucket)
        finally:
            self._bucket = None

    def all_reduce(self, original: Call, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self._bucket is not None:
            self._check_bucket(tensor, *self._bucket)
        elif self._is_gradient(tensor):
            self._epsilon = max(self._epsilon, torch.finfo(tensor.dtype).eps)
            self._mark("all_reduce")
        return original(tensor, *args, **kwargs)

    def _check_bucket(self, sent: Tensor, size: int, norm: float) -> None:
        """A hook may average a bucket or compress it. Any other change of its norm is a clip."""
        if sent.numel() != size or not sent.is_floating_point() or not 0 < norm < math.inf:
            return
        epsilon, ranks = torch.finfo(sent.dtype).eps, dist.get_world_size()
        self._epsilon = max(self._epsilon, epsilon)
        kept = _norm(sent) / norm
        if all(abs(kept * share - 1) > max(1e-3, 2 * epsilon) for share in (1, ranks)):
            nothing = np.zeros(WIDTH)
            threshold = norm * kept * (ranks if kept * ranks < 1 else 1)
            self._bucket_clips.append(Clip(nothing, nothing, self._scale, threshold, norm, "bucket", self.site()))

    def _is_gradient(self, tensor: Tensor) -> bool:
        if not (self.parameters and tensor.is_floating_point()) or tensor.is_sparse:
            return False
        held = [p.grad for p in self.parameters if p.grad is not None and not p.grad.is_sparse]
        return bool(held) and (
            tensor.numel() >= max(g.numel() for g in held) or any(g.data_ptr() == tensor.data_ptr() for g in held)
        )

    def _mark(self, what: str) -> None:
        last = self.events[-1] if self.events else None
        if not (isinstance(last, Mark) and last.what == what):
            self.events.append(Mark(what, self.site()))

    def clear(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        had = any(p.grad is not None for p in self.parameters)
        result = original(*args, **kwargs)
        if had and not self.held().any():
            self._mark("clear")
        return result

    def scale(self, original: Call, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(scaler, *args, **kwargs)
        self._scale = scaler.get_scale()
        return result

    def unscale(self, original: Call, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(scaler, *args, **kwargs)
        if scaler.is_enabled():
            self._scale = 1.0
            self._mark("unscale")
        return result

    def scaler_step(self, original: Call, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """A step that the scaler skips never reaches the optimizer."""
        step = self.step
        result = original(scaler, optimizer, *args, **kwargs)
        if self.step == step and scaler.is_enabled():
            self._outer_steps += 1
            self._close(optimizer, skipped=True)
        return result

    def optimizer_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], handed_on: bool) -> Any:
        self._outer_steps += not handed_on
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            return self._close(optimizer, skipped=False)

        def closure_then_close() -> Any:  # The gradient exists only once the closure has run.
            loss = closure()
            self._close(optimizer, skipped=False)
            return loss

        return args[:1], kwargs | {"closure": closure_then_close}

    def _close(self, optimizer: Any, skipped: bool) -> None:
        # A fused optimizer gets the gradient still scaled, and skips the step itself.
        scale, overflow = getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)
        scale = 1.0 if scale is None else float(scale)
        now = time.perf_counter()
        row = Row(
            step=self.step + 1,
            events=self.events,
            gradient=self.held() / scale,
            weights=self.weights(),
            skipped=skipped or (overflow is not None and bool(overflow)),
            lr=[float(group["lr"]) for group in optimizer.param_groups if group.get("lr") is not None],
            epsilon=self._epsilon,
            seconds=None if self._last_update is None else now - self._last_update,
            site=self.site(),
        )
        if self._latest and self._latest[0] == self._outer_steps:
            _, first, optimizer = self._latest
            row = replace(first, events=first.events + row.events, gradient=row.gradient, epsilon=row.epsilon)
        else:
            self._last_update = now
        self.step, self.events, self._scale = row.step, [], 1.0
        self._latest = (self._outer_steps, row, optimizer)
        self.on_row(row, optimizer)


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.float() if tensor.element_size() < 4 else tensor))
