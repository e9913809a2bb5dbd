"""What every replay of a script does: keep chance out, trace one forward, and measure how the weights move.

recording.py and feeding.py hold the two sides. The watcher, the loaders and the forwards call the public methods, in
this order for each update: a batch, a forward, a backward (those once for each micro-batch), and then the step.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from sweepgrad.audit.observers.forwards import Forwards
from sweepgrad.audit.observers.loaders import Loaders, Pass
from sweepgrad.audit.observers.optimizers import Optimizers
from sweepgrad.audit.replay.epochs import Epochs
from sweepgrad.audit.replay.holding import Holding
from sweepgrad.audit.replay.inputs import Inputs
from sweepgrad.audit.replay.state import HeldTensors
from sweepgrad.audit.replay.steps import StepHandover
from sweepgrad.audit.replay.tape import Tape
from sweepgrad.audit.replay.weights import Weights
from sweepgrad.ledger import Backward, Replay, Role, Row, Seen, Sketch
from sweepgrad.ledger.against import quantile_of
from sweepgrad.measure.recorder import Recorder
from sweepgrad.measure.sketch import SketchOfEach
from sweepgrad.measure.trace import ForwardTracer, names_of
from sweepgrad.runtime.batches import tensors_within

# The others stop at the gradient.
FOLLOW_THE_CHAIN = (Role.EXACT, Role.TWIN, Role.EXACT_AGAIN, Role.TWIN_AGAIN, Role.OWN_STEPS)


@dataclass(frozen=True)
class Observers:
    recorder: Recorder
    loaders: Loaders
    forwards: Forwards
    optimizers: Optimizers
    write: Callable[[Any], None]  # an entry to the ledger
    fact: Callable[..., None]


class Steering:
    inputs: Inputs

    def __init__(self, order: Replay, tape: Tape, observers: Observers) -> None:
        self.order, self.tape, self.rank = order, tape, int(os.environ["RANK"])
        self.recorder, self.loaders, self.forwards = observers.recorder, observers.loaders, observers.forwards
        self.optimizers, self.write, self.fact = observers.optimizers, observers.write, observers.fact
        self.holding, self.epochs = Holding(order, self.fact), Epochs(order, self.write, self.fact)
        self.weights = Weights(order, tape, self.optimizers, self.rank)
        self.steps = StepHandover(order, tape, self.rank)
        self.state: HeldTensors | None = None
        self.backwards = 0  # in the update in progress
        self._modules: list[nn.Module] = []  # that the script has called in it
        self._has_begun = False
        self._first_weights: Sketch | None = None  # that it began with
        self._last_row: Row | None = None  # whose move is measured when the next update begins
        self._tracer: ForwardTracer | None = None
        self._first_pass: Pass | None = None  # that fed the model
        self.recorder.focus = order.optimizer
        self.loaders.hooks = self.forwards.hooks = self
        self.optimizers.on_new = self.holding.widen
        self.write(order)

    @property
    def step(self) -> int:
        """The update in progress."""
        return self.recorder.step + 1

    def is_handed_on(self, step: int) -> bool:
        """Whether an update's examples are."""
        return step in self.order.compared or 0 < step <= self.order.watched_until

    def is_read(self, step: int) -> bool:
        """Whether an update's gradient is sketched, and its row written."""
        return step in self.order.compared or bool(self.order.skipped_updates)

    def _moves_are_compared(self, step: int) -> bool:
        return self.order.role in FOLLOW_THE_CHAIN and step <= self.order.consecutive

    # What the two sides fill in

    def on_begin(self) -> None:
        """The model, the data and the optimizer exist."""

    def exchange(self, current: Pass, data: Any) -> tuple[Any, Any, int | None]:
        """The batch that the script gets, what to remember with it, and its size if it is not the loader's own."""
        raise NotImplementedError

    def begin_micro_batch(self) -> None:
        self.inputs.next_micro_batch()
        self.inputs.on = self.order.at_the_model and self.is_handed_on(self.step)

    def end_micro_batch(self, event: Backward) -> None:
        raise NotImplementedError

    def end_update(self, step: int) -> None:
        raise NotImplementedError

    # A batch

    def trains(self, current: Pass) -> bool:
        if current.epoch.number in self.order.passes:
            self._first_pass = self._first_pass or current
            return True
        first = self._first_pass
        if first is None or not self.order.skipped_updates:
            return False
        built_anew = current.loader.dataset is first.loader.dataset and current.epoch.site == first.epoch.site
        return built_anew or current.loader is first.loader

    @contextlib.contextmanager
    def around_loader(self, current: Pass, beginning: bool) -> Iterator[None]:
        self._begin()
        if not self.trains(current):
            yield
            return
        if self._last_row and self._last_row.step == self.order.steps and self._last_row.ended is None:
            self._last_row.ended = self._sketch_the_weights()  # The script may end with no further forward.
        if beginning:
            self.holding.adopt(current.loader)
        if not current.fetched and (beginning or not current.loader.num_workers):
            self.epochs.beginning = current
        try:
            with self.holding.picking_examples():
                yield
        finally:
            self.epochs.beginning = None

    def _begin(self) -> None:
        """At the first batch or forward that comes after the optimizer was built."""
        if self.holding.begun or not self.optimizers.parameters():
            return
        self.holding.adopt()
        self.holding.begin()
        self.on_begin()
        self.weights.load(self.step)

    # A forward

    @contextlib.contextmanager
    def around_forward(self, module: nn.Module, arguments: Any) -> Iterator[None]:
        self._begin()
        training = torch.is_grad_enabled() and self.holding.begun
        self.holding.widen_a_module(module)
        self.holding.widen(tensors_within(arguments))
        if training:
            self._begin_update()
            self._meet(module)
            self.inputs.forward(arguments)
            self._trace(module)
        if self.holding.begun:
            self.holding.before_forward(training)
        try:
            yield
        finally:
            self.forwards.tracer = None
            self.holding.after_forward(training)

    def _begin_update(self) -> None:
        """At its first forward, or at its first backward if no module is called."""
        if self._has_begun or not self.holding.begun:
            return
        self._has_begun = True
        self._end_the_move()
        self.weights.save(self.step)
        self.weights.load(self.step)
        self._measure_the_first_weights()
        built = [weight for weight in self.optimizers.weights() if weight.built] if self.step == 1 else []
        if built and self.rank == 0 and self.order.role in (Role.EXACT, Role.TWIN):
            self.state = HeldTensors(built)
            self.write(self.state.now(0))
        self.begin_micro_batch()

    def _meet(self, module: nn.Module) -> None:
        if not self._modules:  # What the ranks exchanged before the first forward ties no example to another.
            self.holding.frozen.gathered = False
        if any(module is known for known in self._modules):
            return
        self._modules.append(module)
        self.weights.hand_on_the_rest(module, len(self._modules), self.step)
        if self.step == 1:
            self.holding.adopt(module)

    def _trace(self, module: nn.Module) -> None:
        if self.rank == 0 and not self.backwards and self.step == self.order.traced:
            self._tracer = self._tracer or ForwardTracer(self.step, {})
            self._tracer.names |= names_of(module)
            self.forwards.tracer = self._tracer

    # A backward

    def before_backward(self) -> None:
        self._begin()
        self._begin_update()
        self.holding.before_backward()
        gathers_layers = any(track.peers for track in self.recorder.tracks)
        if self.holding.frozen.gathered and self._modules and not (self.backwards or gathers_layers):
            self.fact(Seen.COLLECTIVES)
        self._measure_the_first_weights()  # Before the first backward, the recorder had no parameters.

    def after_backward(self, event: Backward) -> None:
        if self._tracer:
            self.write(self._tracer.trace)
            self._tracer = None
        self.backwards += 1
        self.end_micro_batch(event)
        self.begin_micro_batch()
        self.holding.between_micro_batches()

    # The step

    def before_step(self, row: Row, optimizer: torch.optim.Optimizer) -> None:
        """An optimizer that calls another's step comes here twice."""
        track = self.recorder.tracks[row.optimizer]
        if not self._is_followed(row):
            followed = {weight for own in self.recorder.followed for weight in own.weights}
            self.weights.hold_back(weight for weight in track.weights if weight not in followed)
        elif self.backwards:
            row.begun = self._first_weights
            self.end_update(row.step)
            self._has_begun, self._modules, self.backwards, self._first_weights = False, [], 0, None
            self.inputs.on = False
        if row.skipped or row.by_hand or self.order.role == Role.OWN_STEPS:
            return
        step = row.step if self._is_followed(row) else self.step
        if self._is_followed(row) and self._moves_are_compared(step):
            self.steps.hand_over(row, optimizer, self.weights.by_the_cells_places(track.weights))
        elif self.order.consecutive < step <= self.order.watched_until:
            self.steps.rest(optimizer)

    def after_step(self, row: Row) -> None:
        followed = self._is_followed(row)
        self.steps.after_step()
        self.weights.after_step(followed)
        if followed and self._moves_are_compared(row.step):
            row.stepped, self._last_row = self._sketch_the_weights(), row
            if row.by_hand:  # It was noticed only as the next one began.
                self._end_the_move()
            elif self.state and row.step == 1:  # in case there is no other
                self.write(self.state.now(1))
        if followed and self._last_row is None:  # Or else the script may not be done with the weights yet.
            self.weights.load(self.step)
        if followed and self.order.against:
            self.holding.frozen.quantile = quantile_of(row.step + 1)
        self.holding.between_micro_batches()

    def _is_followed(self, row: Row) -> bool:
        return self.order.optimizer in (None, row.optimizer)

    def _end_the_move(self) -> None:
        """The script is done with the last update, and the tape has not yet overwritten anything."""
        if self._last_row:
            row, self._last_row = self._last_row, None
            row.ended = self._sketch_the_weights()
            if self.state:
                self.write(self.state.now(row.step))

    def _measure_the_first_weights(self) -> None:
        for track in self.recorder.followed:
            if isinstance(track.sketcher, SketchOfEach):
                track.sketcher.on = self.is_read(self.step)
        if self._first_weights is None and self._moves_are_compared(self.step):
            self._first_weights = self._sketch_the_weights()

    def _sketch_the_weights(self) -> Sketch | None:
        """None while the script's optimizers are not known."""
        track = max(self.recorder.followed, key=lambda track: track.step, default=None)
        return track.sketch("values") if track and track.sketcher else None
