"""Watch a script's forwards: the examples that went in, the precision, batch statistics and random draws."""

import contextlib
import functools
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from sweepgrad.audit.observers.loaders import Batch, Loaders, content_of, row_hashes
from sweepgrad.audit.observers.parameters import moments
from sweepgrad.audit.observers.shards import is_sharded
from sweepgrad.ledger import Backward, Piece, Seen
from sweepgrad.measure.patching import wrap
from sweepgrad.measure.recorder import Recorder
from sweepgrad.measure.trace import ForwardTracer, plain_name
from sweepgrad.runtime import randomness
from sweepgrad.runtime.batches import tensors_within
from sweepgrad.runtime.modes import without_our_modes
from sweepgrad.runtime.shards import local

CLOSE_LOOK = 2  # The slower checks run in this many updates, from the first.
Call = Callable[..., Any]


@dataclass
class Forward:
    number: int
    module: int
    content: int
    piece: Piece
    claimed: bool = False


class ForwardHooks(Protocol):
    """A replay's way in."""

    def around_forward(self, module: nn.Module, arguments: Any) -> contextlib.AbstractContextManager[None]: ...


class Forwards:
    def __init__(
        self, recorder: Recorder, loaders: Loaders, fact: Callable[..., None], begin: Callable[[nn.Module], None]
    ) -> None:
        """`begin` is called before each outermost forward."""
        self.recorder, self.loaders, self.fact, self.begin = recorder, loaders, fact, begin
        self.depth = self._number = 0  # Only modules that have parameters, and those inside them, count.
        self.models: dict[int, nn.Module] = {}  # that the script itself called and trained in the first updates, by id
        self._met: dict[int, nn.Module] = {}  # likewise, trained or not
        self.first_buffers: dict[int, tuple[Tensor, list[float]]] = {}  # with their moments, by id
        self.hooks: ForwardHooks | None = None
        self.at_each_module: Callable[[], None] = lambda: None
        self.tracer: ForwardTracer | None = None
        self._thread = threading.get_ident()
        self._reached: list[Forward] = []  # the forwards that the running backward has passed through
        self._running: Forward | None = None
        self._latest: Forward | None = None
        self._outputs: list[weakref.ref[Tensor]] = []  # of that one
        self._seen_any = False
        self._loading: set[tuple[str | None, tuple[int, ...]]] = set()  # the backwards that have had a new batch
        wrap(nn.Module, "_call_impl", self._call)

    def named_parameters(self) -> Iterator[tuple[str, Tensor]]:
        """Of the models that are trained. A tied one comes once for each name, and with several models, the names
        of all but the largest begin with its class.
        """
        models = sorted(self.models.values(), key=lambda model: -len(list(model.parameters())))
        earlier: set[int] = set()
        for number, model in enumerate(models):
            prefix = f"{type(getattr(model, 'module', model)).__name__}." if number else ""
            own = [pair for pair in model.named_parameters(remove_duplicate=False) if id(pair[1]) not in earlier]
            earlier.update(id(parameter) for _, parameter in own)
            yield from ((prefix + plain_name(name), parameter) for name, parameter in own)

    def buffers(self) -> dict[str, list[float]]:
        """The first moments of the trained models' buffers. Two of one name cannot be told apart, and are left out."""
        named = {id(b): plain_name(name) for model in self.models.values() for name, b in model.named_buffers()}
        counts = Counter(named.values())
        return {
            name: self.first_buffers[key][1]
            for key, name in named.items()
            if key in self.first_buffers and counts[name] == 1
        }

    def names(self) -> dict[int, str]:
        """The first name of each parameter, by id."""
        return {id(parameter): name for name, parameter in reversed(list(self.named_parameters()))}

    def _call(self, original: Call, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self.recorder.in_backward or threading.get_ident() != self._thread or torch.jit.is_tracing():
            return original(module, *args, **kwargs)
        if self.recorder.step < CLOSE_LOOK and torch.is_grad_enabled():
            self._look_at(module)
        if self.depth:
            return self._run(original, module, args, kwargs)
        if next(module.parameters(), None) is None:
            return original(module, *args, **kwargs)
        if self.awaits_its_backward and not any(tensor.requires_grad for tensor in tensors_within([args, kwargs])):
            self.recorder.end_the_backward()  # The model's own backward is not coming.
        self.begin(module)
        with self.hooks.around_forward(module, [args, kwargs]) if self.hooks else contextlib.nullcontext():
            return self._outermost(original, module, args, kwargs)

    def _run(self, original: Call, module: nn.Module, args: Any, kwargs: Any) -> Any:
        self.at_each_module()
        if self.tracer:
            self.tracer.enter(module, [args, kwargs])
        self.depth += 1
        try:
            output = original(module, *args, **kwargs)
        finally:
            self.depth -= 1
        if self.tracer:
            self.tracer.leave(module, output)
        return output

    def _outermost(self, original: Call, module: nn.Module, args: Any, kwargs: Any) -> Any:
        close = self.recorder.step < CLOSE_LOOK
        if close and id(module) not in self._met:
            self._meet(module)
        if close and torch.is_grad_enabled() and any(parameter.requires_grad for parameter in module.parameters()):
            self.models[id(module)] = module
        forward = self._describe(module, tensors_within([args, kwargs])) if torch.is_grad_enabled() else None
        self._running, before = forward, randomness.state()[0] if close and forward else None
        try:
            output = self._run(original, module, args, kwargs)
        finally:
            self._running = None
        if forward:
            forward.piece.random_state = before if close and randomness.state()[0] != before else None
            outputs = [tensor for tensor in tensors_within(output) if tensor.grad_fn is not None]
            for tensor in outputs:
                tensor.register_hook(functools.partial(self._reach, forward))
            self._latest, self._outputs = forward, list(map(weakref.ref, outputs))
        return output

    def _meet(self, model: nn.Module) -> None:
        self._met[id(model)] = model
        for buffer in model.buffers():
            if buffer.dtype in randomness.HALF:
                self.fact(Seen.HALF_BUFFER)
            if buffer.is_floating_point() and not (buffer.is_meta or nn.parameter.is_lazy(buffer)):
                self.first_buffers.setdefault(id(buffer), (buffer, moments(local(buffer.detach()))))
        frozen = [p for p in model.parameters() if not (p.requires_grad or p.is_meta or nn.parameter.is_lazy(p))]
        frozen = [p for p in frozen if not is_sharded(p)]
        if frozen and self.recorder.step == 0:
            kind = type(getattr(model, "module", model)).__name__
            self.fact(Seen.FROZEN, [kind, hash(tuple(map(content_of, frozen)))])

    def _look_at(self, module: nn.Module) -> None:
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and (module.training or module.running_mean is None):
            self.fact(Seen.BATCH_NORM, type(module).__name__)
        if isinstance(module, nn.DataParallel):
            self.fact(Seen.DATA_PARALLEL)

    @without_our_modes()
    def _describe(self, module: nn.Module, inputs: list[Tensor]) -> Forward | None:
        first = examples_among([tensor for tensor in inputs if tensor.dim() and not tensor.is_nested])
        if first is None or first.grad_fn is not None or torch._C._functorch.is_functorch_wrapped_tensor(first):
            return None  # Its input was computed by other layers, so it is not the batch.
        if first.requires_grad and self.awaits_its_backward:
            return None  # Likewise, and then detached, as for a loss that is taken chunk by chunk.
        self._number += 1
        piece = Piece(list(first.shape), row_hashes(first), in_eval_mode=_in_eval_mode(module, "")[:3])
        return Forward(self._number, id(module), content_of(first), piece)

    @property
    def awaits_its_backward(self) -> bool:
        """The latest forward has had none, its output is still there, and no earlier one's is running."""
        is_open = self._latest is not None and not (self._latest.claimed or self._reached)
        return is_open and any(ref() is not None for ref in self._outputs)

    def _reach(self, forward: Forward, gradient: Tensor) -> None:
        if self.recorder.in_backward and not forward.claimed:
            forward.claimed = True
            self._reached.append(forward)

    def pieces(self, event: Backward) -> list[Piece]:
        """The micro-batches whose loss this backward started from.

        With several optimizers it may need no new batch, as in a GAN. It is then taken to have the loader's next one
        only if that was just asked for, or if such a backward has had one before.
        """
        kind = (event.site, tuple(event.reaches or ()))
        may_guess = event.reaches is None or self.loaders.asked_since_claim or kind in self._loading
        taken = len(self.loaders.taken)
        if self._running and not self._running.claimed:  # backward() was called inside the forward.
            self._running.claimed = True
            self._reached.append(self._running)
        reached, self._reached = sorted(self._reached, key=lambda forward: forward.number), []
        pieces: list[Piece] = []
        batches: list[Batch | None] = []
        for forward in (forward for forward in reached if forward.module == reached[0].module):
            batch, piece = (
                self.loaders.claim(forward.content, forward.piece.shape, may_guess and not pieces),
                forward.piece,
            )
            # A second forward is more examples only if it is another batch, and not another view of the same.
            if pieces and (batch is None or any(batch is other for other in batches)):
                continue
            pieces.append(_completed(piece, batch))
            batches.append(batch)
        self._seen_any |= bool(pieces)
        # No module, or one that takes no tensor.
        if may_guess and not self._seen_any and (batch := self.loaders.guess()):
            pieces = [_completed(Piece([batch.size], batch.rows or batch.indices or []), batch)]
        if len(self.loaders.taken) > taken:
            self._loading.add(kind)
        return pieces


def _completed(piece: Piece, batch: Batch | None) -> Piece:
    if batch is not None:
        piece.size, piece.epoch, piece.indices = batch.size, batch.epoch.number, batch.indices
        piece.labels, piece.contents = batch.labels, batch.rows
    return piece


def _in_eval_mode(module: nn.Module, name: str) -> list[str]:
    inside = module.module if isinstance(module, nn.parallel.DistributedDataParallel) else module
    if not any(inner.training for inner in inside.modules()):
        return [plain_name(name).lstrip(".") or "the model"]
    return [found for key, child in module.named_children() for found in _in_eval_mode(child, f"{name}.{key}")]


def examples_among(inputs: list[Tensor]) -> Tensor | None:
    """The first input, unless that is one number for each example, such as a time step, and a richer one follows."""
    if not inputs or inputs[0].numel() > len(inputs[0]):
        return next(iter(inputs), None)
    rich = (t for t in inputs if len(t) == len(inputs[0]) < t.numel() and t.grad_fn is None)
    return next(rich, inputs[0])
