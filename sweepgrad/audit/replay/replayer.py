"""Steers one replay of a script: the exact one keeps its weights and examples, and the others are given them."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from sweepgrad.audit.observers.forwards import Forwards
from sweepgrad.audit.observers.loaders import Loaders, Pass
from sweepgrad.audit.replay import examples, inputs, operations
from sweepgrad.audit.replay.epochs import Epochs
from sweepgrad.audit.replay.holding import Holding
from sweepgrad.audit.replay.state import State
from sweepgrad.audit.replay.tape import Share, Tape
from sweepgrad.diagnosis.tolerances import FIRST_UPDATES
from sweepgrad.ledger import Begun, Fed, Kept, Replay, Role, Row, Seen
from sweepgrad.recorder.patching import wrap
from sweepgrad.recorder.recorder import Recorder
from sweepgrad.recorder.sketch import Sketcher, SketchOfEach
from sweepgrad.recorder.trace import Tracer, names_of, plain_name
from sweepgrad.runtime.batches import tensors_within
from sweepgrad.runtime.numerics import nudge

MOST_BYTES = 2**30  # that one rank keeps of the updates that only the watched number needs


class Replayer:
    """The watcher calls its public methods. It is also the loaders' Stagehand and the forwards' Escort."""

    def __init__(
        self,
        order: Replay,
        tape: Tape,
        observers: tuple[Recorder, Loaders, Forwards],
        parameters: Callable[[], list[Tensor]],
        write: Callable[[Any], None],
        fact: Callable[..., None],
    ) -> None:
        self.order, self.tape, self.parameters, self.write, self.fact = order, tape, parameters, write, fact
        self.recorder, self.loaders, self.forwards = observers
        self.loaders.stagehand = self.forwards.escort = self
        self.rank, self.keeps = int(os.environ["RANK"]), order.role == Role.EXACT
        self.holding, self.epochs = Holding(order, fact), Epochs(order, write, fact)
        self.collector = examples.Collector(self.holding, fact) if self.keeps else None
        self.joiner = examples.Joiner(self.holding)
        self.keeper = inputs.Keeper(fact)
        self.giver = inputs.Giver(order.role, padded=bool(order.passes))
        self.inputs: inputs.Inputs = self.keeper if self.keeps else self.giver
        self._state: State | None = None
        self._tracer: Tracer | None = None
        self._loader: int | None = None  # the id of the first one that fed the model
        self._shares: tuple[int, list[Share]] = (0, [])
        self._resting: list[tuple[dict[str, Any], Any]] = []  # parameter groups, and their learning rates
        self._modules: list[nn.Module] = []  # that the script has called in the update in progress
        self._new_update()
        write(order)
        register_optimizer_step_post_hook(lambda *_: self._after_step())
        if order.scales:
            wrap(torch.amp.GradScaler, "scale", self._scale)

    def _new_update(self) -> None:
        self._begun, self._modules, self._share = False, [], Share()
        self._given: list[bool] = []  # for each micro-batch, whether its input was replaced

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
        if not self.holding.begun and self.parameters():
            self.holding.adopt()
            self.holding.begin()
            if self.keeps or self.order.at_the_model:
                operations.Operations(self._before_operation, self._after_operation).__enter__()
            self._load_weights()

    def _begin_update(self) -> None:
        """At its first forward, or at its first backward if no module is called."""
        if self._begun or not self.holding.begun:
            return
        self._begun = True
        if self.keeps and self.rank == 0 and self.source in self.order.compared:
            self.tape.save(f"weights-{self.source}", [None if _lazy(p) else p.detach() for p in self.parameters()])
        self._load_weights()
        built = [p for p in self.parameters() if not _lazy(p)]
        if self.recorder.step == 0 and built:
            self.write(Begun(1, Sketcher(built)(built)))
        if self.recorder.step == 0 and built and self.rank == 0 and self.order.role in (Role.EXACT, Role.TWIN):
            self._state = State(built)
            self.write(self._state.now(0))
        self._next_micro_batch()

    def _load_weights(self) -> None:
        if not self.keeps and (weights := self.tape.load(f"weights-{self.source}")):
            parameters = [p for p in self.parameters() if not _lazy(p)]
            _copy(zip(parameters, weights, strict=False))
            if self.order.nudge:
                nudge(parameters, self.order.nudge, self.order.draw)

    def _meet_module(self, module: nn.Module) -> None:
        """Once in each update, for each module that the script itself calls."""
        self._modules.append(module)
        name = f"buffers-{self.source}-{len(self._modules)}"
        buffers = {plain_name(key): buffer for key, buffer in module.named_buffers() if not _lazy(buffer)}
        if self.keeps and self.rank == 0 and self.source in self.order.compared and buffers:
            self.tape.save(name, buffers)
        elif not self.keeps:
            _copy((buffers[key], value) for key, value in (self.tape.load(name) or {}).items() if key in buffers)
        if self.recorder.step == 0:
            self.holding.adopt(module)

    def _next_micro_batch(self) -> None:
        self.inputs.next_micro_batch()
        self.inputs.on = self.order.at_the_model and self._handed_on(self.source)
        self.keeper.kept, self.giver.gave = {}, False
        if self.inputs.on and not self.keeps:
            kept = [micro for share in self._shares_of(self.source) for micro in share.micro_batches]
            self.giver.micro_batches = kept if self.order.alone else kept[len(self._given) :][:1]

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
        if looking and (found := operations.rescaling(name, arguments, self.recorder.parameters)):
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
        counts = [1] if self.order.alone else self.order.batches or [1]
        step, number = examples.destination(current, self.recorder.step + 1, len(self.loaders.taken), counts)
        source = step - self.order.delay
        parts = [batch for share in self._shares_of(source) for batch in share.batches]
        parts = parts if self.order.alone and self.order.role != Role.PIECE else parts[number:][:1]
        parts = parts[:1] * len(parts) if self.order.role == Role.COPIES else parts
        joined = self.joiner.batch(current.loader, parts) if parts else None
        return (joined[0], (source, number), joined[1]) if joined else (data, None, None)

    # The watcher's calls
    def new_optimizer(self) -> None:
        self.holding.widen(self.parameters())

    def before_backward(self) -> None:
        self._begin()
        self._begin_update()
        self.holding.before_backward()
        if self.holding.frozen.gathered and self._modules and not self._given:
            self.fact(Seen.COLLECTIVES)
        if isinstance(self.recorder.sketcher, SketchOfEach):
            self.recorder.sketcher.on = self.is_read(self.recorder.step + 1)

    def after_backward(self) -> None:
        if self._tracer:
            self.write(self._tracer.trace)
            self._tracer = None
        self._share.micro_batches.append(self.keeper.kept)
        self._given.append(self.giver.gave)
        self._next_micro_batch()
        self.holding.between_micro_batches()

    def _scale(self, original: Callable[..., Any], scaler: Any, *args: Any, **kwargs: Any) -> Any:
        """With the loss scale that the cell had settled on, and not the one that a scaler starts from."""
        if self.order.scales and self.source in self.order.compared and scaler.is_enabled():
            scale = self.order.scales[self.order.compared.index(self.source)]
            scaler.load_state_dict(scaler.state_dict() | {"scale": scale})
        return original(scaler, *args, **kwargs)

    def before_step(self, row: Row, optimizer: torch.optim.Optimizer) -> None:
        """An optimizer that calls another's step comes here twice."""
        if self._given:
            self._close(row.step, row.step - self.order.delay)
            self._new_update()
            self.inputs.on = False
        if row.skipped:
            self._after_step()
        elif FIRST_UPDATES <= row.step <= self.order.watched_until and not self._resting:
            self._resting = [(group, group["lr"]) for group in optimizer.param_groups if group.get("lr") is not None]
            for group, rate in self._resting:
                group["lr"] = rate * 0

    def _close(self, step: int, source: int) -> None:
        cargo = [batch.cargo for batch in self.loaders.taken]
        if self._state and step <= FIRST_UPDATES:
            self.write(self._state.now(step))
        if self.keeps:
            if self._handed_on(step) and (step in self.order.compared or self.tape.written < MOST_BYTES):
                self._share.batches = cargo if all(cargo) else []
                self.tape.save_share(step, self.rank, self._share)
            self.write(Kept(step, len(cargo), self.tape.written))
            return
        shares = self._shares_of(source) if self._handed_on(source) else []
        if self.order.at_the_model:
            fed = all(self._given) and (len(self._given) == 1 or not self.order.alone)
        else:
            count = 1 if self.order.alone else sum(len(share.batches) for share in shares)
            fed = all(share.batches for share in shares) and cargo == [(source, number) for number in range(count)]
        if shares and fed:
            self.write(Fed(step, source, self.joiner.uses_the_batch))

    def _after_step(self) -> None:
        while self._resting:
            group, rate = self._resting.pop()
            group["lr"] = rate
        self._load_weights()
        self.holding.between_micro_batches()


def _lazy(tensor: Tensor) -> bool:
    return nn.parameter.is_lazy(tensor)


def _copy(pairs: Any) -> None:
    for tensor, value in pairs:
        if value is not None and tensor.shape == value.shape and tensor.layout == torch.strided:
            with contextlib.suppress(RuntimeError):  # An expanded view cannot be written to.
                tensor.data.copy_(value)
