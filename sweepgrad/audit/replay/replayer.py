"""Steers one replay of a script: the exact one keeps its weights and examples, and the others are given them."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from sweepgrad.audit.observers.forwards import Forwards
from sweepgrad.audit.observers.loaders import Loaders, Pass
from sweepgrad.audit.observers.optimizers import Optimizers
from sweepgrad.audit.replay import examples, inputs, operations
from sweepgrad.audit.replay.epochs import Epochs
from sweepgrad.audit.replay.holding import Holding
from sweepgrad.audit.replay.state import State
from sweepgrad.audit.replay.tape import Fetched, Share, Tape
from sweepgrad.audit.replay.weights import Weights
from sweepgrad.diagnosis.tolerances import FIRST_UPDATES
from sweepgrad.ledger import Backward, Begun, Fed, Kept, Replay, Role, Row, Seen
from sweepgrad.measure.patching import wrap
from sweepgrad.measure.recorder import Recorder
from sweepgrad.measure.sketch import SketchOfEach
from sweepgrad.measure.trace import Tracer, names_of
from sweepgrad.measure.track import sketch_of_values
from sweepgrad.runtime.batches import tensors_within

MOST_BYTES = 2**30  # that one rank keeps of the updates that only the watched number needs


class Replayer:
    """The watcher calls its public methods. It is also the loaders' Stagehand and the forwards' Escort."""

    def __init__(
        self,
        order: Replay,
        tape: Tape,
        observers: tuple[Recorder, Loaders, Forwards, Optimizers],
        write: Callable[[Any], None],
        fact: Callable[..., None],
    ) -> None:
        self.order, self.tape, self.write, self.fact = order, tape, write, fact
        self.recorder, self.loaders, self.forwards, self.optimizers = observers
        self.recorder.focus = order.optimizer
        self.loaders.stagehand = self.forwards.escort = self
        self.rank, self.keeps = int(os.environ["RANK"]), order.role == Role.EXACT
        self.holding, self.epochs = Holding(order, fact), Epochs(order, write, fact)
        self.weights = Weights(order, tape, self.optimizers, self.rank)
        self.optimizers.on_new = self.holding.widen
        self.collector = examples.Collector(self.holding, fact) if self.keeps else None
        self.joiner = examples.Joiner(self.holding)
        self.keeper = inputs.Keeper(fact)
        self.giver = inputs.Giver(order.role, padded=bool(order.passes))
        self.inputs: inputs.Inputs = self.keeper if self.keeps else self.giver
        self._state: State | None = None
        self._tracer: Tracer | None = None
        self._loader: int | None = None  # the id of the first one that fed the model
        self._shares: tuple[int, list[Share]] = (0, [])
        self._followed = True  # the optimizer that steps now
        self._modules: list[nn.Module] = []  # that the script has called in the update in progress
        self._new_update()
        write(order)
        register_optimizer_step_post_hook(lambda *_: self._after_step())
        if order.scales:
            wrap(torch.amp.GradScaler, "scale", self._scale)

    def _new_update(self) -> None:
        self._begun, self._modules, self._share = False, [], Share()
        self._given: list[bool] = []  # for each backward, whether all that the followed gradient needs was replaced
        self._inputs_given: list[bool] = []  # for each that had an input of its own, whether that was

    @property
    def source(self) -> int:
        """The cell's update that the one in progress stands for."""
        return self.recorder.step + 1 - self.order.delay

    def _handed_on(self, source: int) -> bool:
        return source in self.order.compared or 0 < source <= self.order.watched_until

    def is_read(self, step: int) -> bool:
        """Whether an update's gradient is sketched, and its row written."""
        return step - self.order.delay in self.order.compared or bool(self.order.skipped_updates)

    def _shares_of(self, source: int) -> list[Share]:
        if self._shares[0] != source:
            self._shares = (source, self.tape.shares(source, None if self.order.alone else self.rank))
        return self._shares[1]

    def _begin(self) -> None:
        """At the first batch or forward that comes after the optimizer was built."""
        if not self.holding.begun and self.optimizers.parameters():
            self.holding.adopt()
            self.holding.begin()
            if self.keeps or self.order.at_the_model:
                operations.Operations(self._before_operation, self._after_operation).__enter__()
            self.weights.load(self.source)

    def _begin_update(self) -> None:
        """At its first forward, or at its first backward if no module is called."""
        if self._begun or not self.holding.begun:
            return
        self._begun = True
        self.weights.save(self.source)
        self.weights.load(self.source)
        if self.recorder.step == 0 and (built := [weight for weight in self.optimizers.weights() if weight.built]):
            if (sketch := sketch_of_values(built)) is not None:
                self.write(Begun(1, sketch))
            if self.rank == 0 and self.order.role in (Role.EXACT, Role.TWIN):
                self._state = State(built)
                self.write(self._state.now(0))
        self._next_micro_batch()

    def _meet_module(self, module: nn.Module) -> None:
        """Once in each update, for each module that the script itself calls."""
        self._modules.append(module)
        self.weights.hand_on_the_rest(module, len(self._modules), self.source)
        if self.recorder.step == 0:
            self.holding.adopt(module)

    def _next_micro_batch(self) -> None:
        self.inputs.next_micro_batch()
        self.inputs.on = self.order.at_the_model and self._handed_on(self.source)
        self.keeper.kept, self.giver.gave = {}, False
        if self.inputs.on and not self.keeps:
            shares, done = self._shares_of(self.source), len(self._given)
            if self.order.alone and self.order.optimizer is not None:
                groups = (group for share in shares for group in share.for_the_twin(self.order.joined)[done:][:1])
                self.giver.micro_batches = [micro for group in groups for micro in group]
            else:
                kept = [micro for share in shares for micro in share.micro_batches]
                self.giver.micro_batches = kept if self.order.alone else kept[done:][:1]

    # The forwards' Escort
    @contextlib.contextmanager
    def around_forward(self, module: nn.Module, arguments: Any) -> Iterator[None]:
        self._begin()
        training = torch.is_grad_enabled() and self.holding.begun
        self.holding.widen([*module.parameters(), *module.buffers(), *tensors_within(arguments)])
        if training:
            self._begin_update()
            self.holding.frozen.gathered &= bool(self._modules)
            if not any(module is known for known in self._modules):
                self._meet_module(module)
            self.inputs.forward(arguments)
            if self.source == self.order.compared[0] and self.rank == 0 and not self._given:
                self._tracer = self._tracer or Tracer(self.source, {})
                self._tracer.names |= names_of(module)
                self.forwards.tracer = self._tracer
        if self.holding.begun:
            self.holding.before_forward(training)
        try:
            yield
        finally:
            self.forwards.tracer = None
            self.holding.after_forward(training)

    def _before_operation(self, name: str, arguments: Any) -> None:
        if not (self.forwards.depth or self.recorder.in_backward):
            self.inputs.operation(arguments)
        looking = self.keeps and self.recorder.step == 0 and not self.recorder.in_backward
        if looking and (found := operations.rescaling(name, arguments, self.recorder.tracks)):
            self.fact(Seen.RESCALED, list(found), each_site=True)
        if self._state and self.recorder.step < FIRST_UPDATES and self._state.is_changed_by(name, arguments):
            self.fact(Seen.STATE_CHANGED)

    def _after_operation(self, name: str, arguments: Any, result: Any) -> None:
        if self.keeps and self.order.at_the_model and not self.forwards.depth:
            self.keeper.follow(name, arguments, result)

    # The loaders' Stagehand
    def _trains(self, current: Pass) -> bool:
        if current.epoch.number in self.order.passes:
            self._loader = self._loader or id(current.loader)
            return True
        return bool(self.order.skipped_updates) and id(current.loader) == self._loader

    @contextlib.contextmanager
    def around_loader(self, current: Pass, beginning: bool) -> Iterator[None]:
        self._begin()
        if not self._trains(current):
            yield
            return
        if beginning:
            self.holding.adopt(current.loader)
        if not current.fetched:
            self.epochs.beginning = current if beginning or not current.loader.num_workers else None
        with self.holding.picking_examples(), contextlib.ExitStack() as stack:
            stack.callback(setattr, self.epochs, "beginning", None)
            if self.collector:
                self.collector.wanted = True
                stack.callback(setattr, self.collector, "wanted", False)
            yield

    def exchange(self, current: Pass, data: Any) -> tuple[Any, Any, int | None]:
        """The batch that the script gets, what to remember with it, and its size if it is not the loader's own."""
        if self._trains(current):
            self.epochs.fetched(current)
        if self.collector:
            return *self.collector.unwrap(data), None
        if current.epoch.number not in self.order.passes:
            return data, None, None
        counts = [self._own_batches(count) for count in self.order.batches or [1]]
        step, number = examples.destination(current, self.recorder.step + 1, len(self.loaders.taken), counts)
        source = step - self.order.delay
        parts = [batch for share in self._shares_of(source) for batch in self._behind(share.batches, number)]
        parts = parts[:1] if self.order.role == Role.PIECE else parts
        parts = parts[:1] * len(parts) if self.order.role == Role.COPIES else parts
        joined = self.joiner.batch(current.loader, parts) if parts else None
        return (joined[0], (source, number), joined[1]) if joined else (data, None, None)

    def _own_batches(self, count: int) -> int:
        """For an update in which a rank of the cell took `count`. One optimizer's may span several of another's."""
        if not self.order.alone:
            return count
        return 1 if self.order.optimizer is None else -(-count // self.order.joined)

    def _behind(self, batches: list[Fetched], number: int) -> list[Fetched]:
        """Those of a rank's that go into this run's batch with this number."""
        if not self.order.alone:
            return batches[number:][:1]
        return batches if self.order.optimizer is None else batches[number * self.order.joined :][: self.order.joined]

    # The watcher's calls
    def before_backward(self) -> None:
        self._begin()
        self._begin_update()
        self.holding.before_backward()
        if self.holding.frozen.gathered and self._modules and not self._given:
            self.fact(Seen.COLLECTIVES)
        for track in self.recorder.followed:
            if isinstance(track.sketcher, SketchOfEach):
                track.sketcher.on = self.is_read(self.recorder.step + 1)

    def after_backward(self, event: Backward) -> None:
        if self._tracer:
            self.write(self._tracer.trace)
            self._tracer = None
        self._share.micro_batches.append(self.keeper.kept)
        self._share.reaches.append(tuple(event.reaches or ()))
        # A generator's backward may need nothing but what its critic's was given.
        nothing_new = self.order.optimizer is not None and self.inputs.first is None
        self._inputs_given += [] if nothing_new else [self.giver.gave]
        as_before = nothing_new and bool(self._inputs_given) and all(self._inputs_given)
        self._given.append(self.giver.gave or as_before or not self._is_followed(event))
        self._next_micro_batch()
        self.holding.between_micro_batches()

    def _is_followed(self, event: Backward) -> bool:
        return not event.reaches or self.order.optimizer in event.reaches

    def _scale(self, original: Callable[..., Any], scaler: Any, *args: Any, **kwargs: Any) -> Any:
        """With the loss scale that the cell had settled on, and not the one that a scaler starts from."""
        if self.order.scales and self.source in self.order.compared and scaler.is_enabled():
            scale = self.order.scales[self.order.compared.index(self.source)]
            scaler.load_state_dict(scaler.state_dict() | {"scale": scale})
        return original(scaler, *args, **kwargs)

    def before_step(self, row: Row, optimizer: torch.optim.Optimizer) -> None:
        """An optimizer that calls another's step comes here twice."""
        self._followed = self.order.optimizer in (None, row.optimizer)
        if not self._followed:
            self.weights.hold_back(self.recorder.tracks[row.optimizer].weights)
        elif self._given:
            self._close(row.step, row.step - self.order.delay)
            self._new_update()
            self.inputs.on = False
        if row.skipped:
            self._after_step()
        elif FIRST_UPDATES <= self.recorder.step + (not self._followed) <= self.order.watched_until:
            self.weights.rest(optimizer)

    def _close(self, step: int, source: int) -> None:
        cargo = [batch.cargo for batch in self.loaders.taken]
        if self._state and step <= FIRST_UPDATES:
            self.write(self._state.now(step))
        if self.keeps:
            if self._handed_on(step) and (step in self.order.compared or self.tape.written < MOST_BYTES):
                self._share.batches = cargo if all(cargo) else []
                self.tape.save_share(step, self.rank, self._share)
            self.write(Kept(step, len(cargo)))
            return
        shares = self._shares_of(source) if self._handed_on(source) else []
        if self.order.at_the_model:
            fed = all(self._given) and (
                len(self._given) == 1 or not self.order.alone or self.order.optimizer is not None
            )
        else:
            count = self._own_batches(max((len(share.batches) for share in shares), default=0))
            fed = all(share.batches for share in shares) and cargo == [(source, number) for number in range(count)]
        if shares and fed:
            self.write(Fed(step, source, self.joiner.uses_the_batch))

    def _after_step(self) -> None:
        self.weights.after_step(self._followed)
        if self._followed:
            self.weights.load(self.source)
        self.holding.between_micro_batches()
