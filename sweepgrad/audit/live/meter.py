"""In place of the recorder: count a script's updates, and note the batch, loss and gradient norm of some."""

import math
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grad
from torch.optim.optimizer import register_optimizer_step_pre_hook

from sweepgrad.audit.live.examples import Examples
from sweepgrad.audit.live.logbook import Logbook
from sweepgrad.audit.observers import graph
from sweepgrad.audit.running import Stop
from sweepgrad.folder.files import Json
from sweepgrad.measure.patching import wrap
from sweepgrad.runtime.batches import tensors
from sweepgrad.runtime.shards import local
from sweepgrad.spec.cell import Cell

Call = Callable[..., Any]
Squares = Callable[[], float]  # It reads a tensor, and so is called as late as can be.
EACH_UNTIL, THEN_EVERY = 200, 10  # updates that are measured
MOST_BACKWARDS = 4096  # that are kept of one update, for a script that never steps
OF_OLD_FSDP = ("_fsdp_flattened", "_is_flat_param")  # attributes of a parameter that is some shard of the real one


class Meter:
    """It changes no number, and starts no collective."""

    def __init__(self, cell: Cell, open_a_book: Callable[[Callable[[], Json]], Logbook]) -> None:
        self.steps, self.ranks = cell.last_update, cell.world_size
        self.step = self.seen = 0  # updates, and this rank's examples in them
        self.book = open_a_book(lambda: {"step": self.step, "seen": self.seen})
        self.before_the_first_backward: Callable[[], None] = lambda: None
        self.after_an_update: Callable[[], None] = lambda: None
        self.device: torch.device | None = None
        self.precision: str | None = None
        self._examples = Examples(cell.largest_piece if "micro_batch" in cell.placeholders else None, self.book.tick)
        self._backwards = 0  # in the whole run
        self._stepped: weakref.WeakKeyDictionary[Any, tuple[int, int]] = weakref.WeakKeyDictionary()
        self._first_step = 0  # above 0 in a run that has resumed
        self._in_backward = False
        self._unscaled: Tensor | None = None  # the loss that a GradScaler was given last
        self._sizes: deque[tuple[int, int]] = deque(maxlen=MOST_BACKWARDS)  # of this update's, as Examples gives them
        self._losses: deque[Tensor] = deque(maxlen=MOST_BACKWARDS)
        self._by_hand: torch.optim.Optimizer | None = torch.optim.SGD([{"params": []}])  # until the script makes one
        self._clipped: dict[frozenset[int], Squares | None] = {}  # what the last clip of these parameters met
        self._last: tuple[float, int] | None = None  # the time of the latest reading, and its step
        for owner, name, around in (
            (torch.autograd, "backward", self._backward),
            (torch.optim.Optimizer, "__init__", self._new_optimizer),
            (clip_grad, "_clip_grads_with_norm_", self._clip),
            (torch.nn.utils, "clip_grads_with_norm_", self._clip),
            (torch.nn.utils, "clip_grad_value_", self._clip),
            (torch.amp.GradScaler, "scale", self._scale),
            (torch.amp.GradScaler, "step", self._scaler_step),
        ):
            wrap(owner, name, torch.compiler.disable(around, recursive=False))
        register_optimizer_step_pre_hook(torch.compiler.disable(self._before_step))

    def go_on_from(self, step: int, seen: int) -> None:
        self.step = self._first_step = step
        self.seen = seen

    @property
    def _is_measured(self) -> bool:
        """Of the update in progress. Every rank and cell chooses the same."""
        return self.step < EACH_UNTIL or (self.step + 1) % THEN_EVERY == 0

    def _backward(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        if self._in_backward:  # reentrant checkpointing
            return original(*args, **kwargs)
        roots = args[0] if args else kwargs["tensors"]
        if not self._backwards:
            self.before_the_first_backward()
            self.precision = graph.precision(tensors(roots))
        if self.step >= self.steps:  # Here, the script has logged what follows its last update.
            raise Stop
        self._backwards += 1
        self._sizes.append(self._examples.take())
        loss, self._unscaled = roots if self._unscaled is None else self._unscaled, None
        if self._is_measured and isinstance(loss, Tensor) and loss.numel() == 1:
            self._losses.append(local(loss.detach()).clone())
        self._in_backward = True
        try:
            return original(*args, **kwargs)
        finally:
            self._in_backward = False
            if self._by_hand:
                self._count(self._by_hand)

    def _new_optimizer(self, original: Call, *args: Any, **kwargs: Any) -> None:
        """With none, each backward counts as an update."""
        self._by_hand = None
        original(*args, **kwargs)

    def _scale(self, original: Call, scaler: Any, outputs: Any) -> Any:
        self._unscaled = outputs if isinstance(outputs, Tensor) else None
        return original(scaler, outputs)

    def _clip(self, original: Call, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        if self._is_measured:
            self._clipped[frozenset(map(id, parameters))] = self._share_of_the_squares(parameters)
        return original(parameters, *args, **kwargs)

    def _scaler_step(self, original: Call, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """A step that the scaler skips never reaches the optimizer, and is an update all the same."""
        result = original(scaler, optimizer, *args, **kwargs)
        self._count(optimizer)
        return result

    def _before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            return self._count(optimizer)

        def closure_then_count() -> Any:  # The gradient exists only once the closure has run.
            loss = closure()
            if not counted:
                counted.append(True)
                self._count(optimizer)
            return loss

        counted: list[bool] = []
        return args[:1], kwargs | {"closure": closure_then_count}

    def _count(self, optimizer: Any) -> None:
        """The optimizer that has stepped most often counts. A step with no backward since its last is no update."""
        steps, backwards = self._stepped.get(optimizer, (self._first_step, 0))
        if backwards == self._backwards:
            return
        self._stepped[optimizer] = steps + 1, self._backwards
        is_an_update = steps >= self.step  # Or else it is a second optimizer, and these backwards were its own.
        examples = sum(loaded for loaded, _ in self._sizes) or sum(given for _, given in self._sizes)
        figures = self._figures(optimizer, examples) if is_an_update and self._is_measured else None
        for kept in (self._sizes, self._losses, self._clipped):
            kept.clear()
        if is_an_update:
            self.step, self.seen = self.step + 1, self.seen + examples
            if figures:
                self.book.note(**figures)
            self.after_an_update()

    def _figures(self, optimizer: Any, examples: int) -> Json:
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self.device = parameters[0].device if parameters else None
        last, self._last = self._last, (time.perf_counter(), self.step)
        losses = list(self._losses)
        rates = [group["lr"] for group in optimizer.param_groups if group["params"] and group.get("lr") is not None]
        is_scaled = getattr(optimizer, "grad_scale", None) is not None  # A fused optimizer unscales by itself.
        return {
            "examples": examples,
            "backwards": len(self._sizes),
            **({"loss": lambda: math.fsum(map(float, losses))} if losses else {}),
            "squares": self._before_any_clip(parameters, is_scaled),
            "lr": max(map(float, rates), default=None),
            "seconds": last and (self._last[0] - last[0]) / (self.step - last[1]),
        }

    def _before_any_clip(self, parameters: list[Tensor], is_scaled: bool) -> Squares | None:
        """None if two clips have met the same gradient, as the second then saw only what the first had left."""
        clipped = {key for some in self._clipped for key in some}
        rest = [one for one in parameters if id(one) not in clipped and one.grad is not None]
        parts = [*self._clipped.values(), *([self._share_of_the_squares(rest)] if rest else [])]
        if not parts or None in parts or (rest and is_scaled) or len(clipped) < sum(map(len, self._clipped)):
            return None
        return lambda: sum(part() for part in parts if part)

    def _share_of_the_squares(self, parameters: Iterable[Tensor]) -> Squares | None:
        """Over all ranks, these add up to the square of the gradient's norm. None if it is unknown what they hold."""
        by_share: dict[float, list[Tensor]] = {}
        for parameter in parameters:
            if not isinstance(parameter, nn.Parameter) or any(hasattr(parameter, name) for name in OF_OLD_FSDP):
                return None
            if (gradient := parameter.grad) is None:
                continue
            places = getattr(gradient, "placements", ())
            if gradient.is_sparse or any(place.is_partial() for place in places):
                return None
            split = (axis for axis, place in enumerate(places) if not place.is_replicate())
            parts = math.prod(gradient.device_mesh.size(axis) for axis in split)  # type: ignore[attr-defined]
            by_share.setdefault(parts / self.ranks, []).append(local(gradient))
        norms = {share: torch.nn.utils.get_total_norm(some) for share, some in by_share.items()}
        return (lambda: sum(share * float(norm) ** 2 for share, norm in norms.items())) if norms else None
