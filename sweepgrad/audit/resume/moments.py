"""Sketch what a rank holds as each update begins: weights, the optimizer's state, buffers, copies and loss scales."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sweepgrad.audit.observers.optimizers import Optimizers
from sweepgrad.audit.observers.parameters import name_of
from sweepgrad.audit.observers.zero import Copied
from sweepgrad.audit.resume import holders
from sweepgrad.ledger import Row, Sketch
from sweepgrad.ledger.resumes import Moment, Subject
from sweepgrad.measure.patching import wrap
from sweepgrad.measure.sketch import EACH, sketch_of
from sweepgrad.measure.trace import plain_name
from sweepgrad.measure.weights import Weight
from sweepgrad.runtime.modes import without_our_modes
from sweepgrad.runtime.shards import local

SAMPLED = 4096  # elements of each tensor, so that a moment's cost does not grow with the model's width
SCALER = {"scale": "the loss scale", "_growth_tracker": "the GradScaler's count of steps towards a larger loss scale"}


@dataclass
class Taken:
    """A moment whose parameters have no names yet: those are known once all models have been called."""

    moment: Moment
    weights: dict[Weight, Sketch]
    state: dict[tuple[Weight, str], Sketch]
    schedulers: dict[str, Any] = field(default_factory=dict)


class Moments:
    def __init__(self, optimizers: Optimizers, with_the_rest: bool) -> None:
        """`with_the_rest`: buffers and copies too. Only rank 0's count, since DDP gives the others its buffers."""
        self.optimizers, self.with_the_rest = optimizers, with_the_rest
        self._optimizers: list[weakref.ref[Optimizer]] = []  # also those inside another
        self._scalers: list[weakref.ref[torch.amp.GradScaler]] = []
        self._models: dict[int, nn.Module] = {}  # that were called in this update
        self._buffers: dict[tuple[int, str], Sketch] = {}  # before the forward, by their model's id and their name
        self._once_weights: set[bytes] = set()
        self._first: dict[str, bytes] = {}
        wrap(Optimizer, "__init__", lambda *args, **kwargs: _remember(self._optimizers, *args, **kwargs))
        wrap(torch.amp.GradScaler, "__init__", lambda *args, **kwargs: _remember(self._scalers, *args, **kwargs))

    def start_again(self) -> None:
        """The forwards so far lead to no backward."""
        self._models, self._buffers = {}, {}

    @without_our_modes()
    def before_forward(self, module: nn.Module) -> None:
        """Of an update's first micro-batch, which may change the buffers."""
        if not self.with_the_rest:
            return
        self._models[id(module)] = module
        for name, buffer in module.named_buffers():
            if (sketch := sample(buffer)) is not None:
                self._buffers.setdefault((id(module), plain_name(name)), sketch)

    @without_our_modes()
    def take(self, number: int, with_the_state: bool) -> Taken:
        """Before an update's first backward."""
        held = [weight for weight in self.optimizers.weights() if weight.built]
        weights = {weight: sketch for weight in held if (sketch := sample(weight.stored())) is not None}
        moment = Moment(number, {}, {Subject.SCALE: dict(self._scales())})
        if self.with_the_rest:
            self._once_weights.update(sketch.tobytes() for sketch in (*weights.values(), *self._buffers.values()))
            self._take_the_rest(moment, held)
        self.start_again()
        return Taken(moment, weights, dict(self._state()) if with_the_state else {})

    @without_our_modes()
    def has_a_gradient(self) -> bool:
        gradients = (gradient for weight in self.optimizers.weights() if (gradient := weight.gradient()) is not None)
        return any(sketch is not None and sketch.any() for sketch in map(sample, gradients))

    def _scales(self) -> Iterator[tuple[str, float]]:
        scalers = [scaler for ref in self._scalers if (scaler := ref()) is not None and scaler.is_enabled()]
        for number, scaler in enumerate(scalers, 1):
            state, which = scaler.state_dict(), f" (scaler {number})" if number > 1 else ""
            yield from ((name + which, float(state[key])) for key, name in SCALER.items() if key in state)
        for number, scale in enumerate(self.optimizers.engines.loss_scales(), 1):
            yield f"DeepSpeed's loss scale{f' (engine {number})' if number > 1 else ''}", scale

    def _state(self) -> Iterator[tuple[tuple[Weight, str], Sketch]]:
        known = {id(weight.parameter): weight for weight in reversed(self.optimizers.held())}
        copied = [weight for weight in known.values() if isinstance(weight, Copied)]
        for parameter, state in self._states():
            for key, value in state.items():
                if id(parameter) in known and (sketch := sample(value)) is not None:
                    yield (known[id(parameter)], str(key)), sketch
                for weight in copied if isinstance(value, Tensor | int | float) else ():
                    if (sketch := sample(weight.beside(parameter, torch.as_tensor(value)))) is not None:
                        yield (weight, str(key)), sketch

    def _states(self) -> list[tuple[Tensor, dict[Any, Any]]]:
        alive = filter(None, (ref() for ref in self._optimizers))
        return [pair for optimizer in alive for pair in optimizer.state.items() if isinstance(pair[1], dict)]

    def _take_the_rest(self, moment: Moment, weights: list[Weight]) -> None:
        stepped = [t for weight in weights for t in (weight.parameter, weight.leaf()) if t is not None]
        ids = set(map(id, stepped))
        trained = [model for model in self._models.values() if any(id(p) in ids for p in model.parameters())]
        moment.tensors[Subject.BUFFERS], moment.tensors[Subject.WEIGHTS] = {}, {}
        kinds = [type(getattr(model, "module", model)).__name__ for model in trained]
        for place, model in enumerate(trained):
            prefix = kinds[place] + (f" {place + 1}" if kinds.count(kinds[place]) > 1 else "")
            for name, tensor, is_a_buffer in holders.tensors_of(model):
                stepped.append(tensor)
                if is_a_buffer:
                    subject, sketch = Subject.BUFFERS, self._buffers.get((id(model), name))
                else:
                    subject, sketch = Subject.WEIGHTS, None if id(tensor) in ids else sample(tensor)
                if sketch is not None:
                    moment.tensors[subject][f"{prefix}.{name}"] = sketch
        stepped += [value for _, state in self._states() for value in state.values() if isinstance(value, Tensor)]
        own = {key for tensor in (*stepped, *(weight.stored() for weight in weights)) for key in _keys(tensor)}
        copies = moment.tensors[Subject.COPIES] = dict(self._copies(own, weights))
        for name, sketch in copies.items():
            now = sketch.tobytes()
            if now == self._first.setdefault(name, now) or now in self._once_weights:
                moment.idle.append(name)

    def _copies(self, own: set[int], weights: list[Weight]) -> Iterator[tuple[str, Sketch]]:
        """`own`: the keys of the trained models' tensors."""
        for prefix, holder in holders.holders(Counter(tuple(weight.shape) for weight in weights)).items():
            for name, tensor, _ in holders.tensors_of(holder):
                if own.isdisjoint(_keys(tensor)):
                    sketch = self._buffers.get((id(holder), name), sample(tensor))
                    if sketch is not None:
                        yield f"{prefix}.{name}", sketch


def note_the_step(moment: Moment, row: Row) -> None:
    moment.step, moment.skipped = moment.step or row.step, moment.skipped or row.skipped
    moment.gradient, moment.epsilon = np.concatenate([moment.gradient, row.gradient]), max(moment.epsilon, row.epsilon)
    whose = f" of optimizer {row.optimizer + 1}" if row.optimizer else ""
    rates, settings = (moment.numbers.setdefault(subject, {}) for subject in (Subject.RATE, Subject.SETTINGS))
    for number, rate in enumerate(row.lr):
        rates[f"the learning rate{f' of parameter group {number}' if number else ''}{whose}"] = rate
    for number, group in enumerate(row.settings or ()):
        where = f" of parameter group {number}" if number else ""
        settings |= {f"the optimizer's {key}{where}{whose}": value for key, value in group.items()}


def named(taken: Taken, names: Callable[[Weight], str]) -> Moment:
    moment = replace(taken.moment, tensors=dict(taken.moment.tensors))
    weights = {names(weight): sketch for weight, sketch in taken.weights.items()}
    moment.tensors[Subject.WEIGHTS] = weights | moment.tensors.get(Subject.WEIGHTS, {})
    moment.tensors[Subject.OPTIMIZER] = {f"{key} of {names(weight)}": s for (weight, key), s in taken.state.items()}
    return moment


def namer(optimizers: Optimizers, names: dict[int, str]) -> Callable[[Weight], str]:
    """`names` are those of the models' tensors, by id."""
    places = {weight: place for some in (optimizers.held(), optimizers.weights()) for place, weight in enumerate(some)}
    return lambda weight: name_of(weight, places.get(weight, 0), names)


def sample(value: Any) -> Sketch | None:
    """Of a tensor, or of this rank's shard of it, or of a number. None for anything else."""
    if isinstance(value, int | float):
        return np.pad([float(value)], (0, EACH - 1))
    if not isinstance(value, Tensor) or not _is_dense(tensor := local(value)):
        return None
    flat = tensor.detach().reshape(-1)
    part = flat[:: len(flat) // SAMPLED | 1]
    return np.pad([float(part)], (0, EACH - 1)) if len(part) == 1 and not part.is_complex() else sketch_of(part)


def _is_dense(tensor: Tensor) -> bool:
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested or tensor.is_quantized:
        return False
    return type(tensor) in (Tensor, nn.Parameter) and tensor.untyped_storage().size() > 0 < tensor.numel()


def _keys(tensor: Tensor) -> list[int]:
    """Its id and its address: a state_dict holds other tensors with the same memory."""
    return [id(tensor), *([local(tensor).data_ptr()] if _is_dense(local(tensor)) else [])]


def _remember(made: list[Any], original: Callable[..., None], thing: Any, *args: Any, **kwargs: Any) -> None:
    original(thing, *args, **kwargs)
    made.append(weakref.ref(thing))
