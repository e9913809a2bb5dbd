"""The replays of two commands: the cell's, which records; the other's, which is fed; and each under other draws."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from sweepgrad.audit.against import examples, inventory, sampling
from sweepgrad.audit.against.inputs import InputMatcher
from sweepgrad.audit.against.layers import LayerTracer
from sweepgrad.audit.against.weights import ListedWeights, MatchedWeights
from sweepgrad.audit.observers.loaders import Pass
from sweepgrad.audit.observers.schedules import Schedules
from sweepgrad.audit.replay import operations
from sweepgrad.audit.replay.examples import destination
from sweepgrad.audit.replay.inputs import Inputs
from sweepgrad.audit.replay.recording import RecordingReplay
from sweepgrad.audit.replay.steering import Observers, Steering
from sweepgrad.audit.replay.tape import Share, Tape
from sweepgrad.ledger import Backward, Fed, Replay, Role, Row, Seen
from sweepgrad.ledger.against import Draw, Dropout, FirstForward, Forecast, Inventory, Pair
from sweepgrad.measure.patching import user_site, wrap
from sweepgrad.measure.trace import names_of
from sweepgrad.runtime.batches import tensors

Call = Callable[..., Any]
DRAWS_OF = {False: Role.DRAWS, True: Role.DRAWS_OF_THE_OTHER}  # by `Replay.alone`. These name files on the tape too.


class Listing(Steering):
    """What all of them do in the first update: list the tensors, and follow the first forward."""

    def __init__(self, order: Replay, tape: Tape, observers: Observers) -> None:
        examples.seed_each_example(observers.fact)  # before the recording wraps it
        super().__init__(order, tape, observers)
        self.holdings = inventory.Holdings(self.optimizers, tape.load(f"{DRAWS_OF[order.alone]}-{self.rank}"))
        self.layers, self.first_forward = LayerTracer(self._place_of), FirstForward([], [], [])
        self._cells_places: dict[int, int] = {}  # by the id of a parameter, or of its module under FSDP
        self._in_training = False  # inside a forward that will get a backward
        self.holding.frozen.on_dropout, self.holding.frozen.on_draw = self._on_dropout, self._on_draw
        wrap(torch.autograd, "backward", self._backward)

    def on_listed(self, places: range) -> None:
        """These tensors are new, and no forward has used them yet."""

    def pairs(self) -> list[Pair]:
        return []

    @property
    def _is_first(self) -> bool:
        return self.step == 1 and not self.backwards

    @contextlib.contextmanager
    def around_forward(self, module: nn.Module, arguments: Any) -> Iterator[None]:
        self._begin()
        if self.holding.begun and self._is_first:
            self.holding.widen_a_module(module)
            self.on_listed(self.holdings.meet(module))
        with super().around_forward(module, arguments):
            self._in_training = self.holding.begun and torch.is_grad_enabled()
            if self._is_first and self._in_training:
                self.layers.names |= names_of(module)
                self.forwards.tracer = self.layers
            try:
                yield
            finally:
                self._in_training = False

    def _on_dropout(self, rate: float, size: int) -> None:
        if self._in_training or not self.forwards.depth:
            self.first_forward.dropout.append(Dropout(rate, size, user_site()))

    def _on_draw(self, distribution: str) -> None:
        before_the_model = not (self.forwards.depth or self._modules)
        self.first_forward.draws.append(Draw(distribution, before_the_model, user_site()))

    def _trace(self, module: nn.Module) -> None:
        """`layers` takes its place."""

    def know(self, place: int, cells_place: int) -> None:
        weight = self.holdings.weights[place]
        if self.holdings.listed[place].kind != "buffer":
            holder = weight.holder()
            self._cells_places.setdefault(id(holder[0]) if holder else id(weight.leaf()), cells_place)

    def _place_of(self, module: nn.Module) -> int | None:
        keys = (id(module), *map(id, module.parameters(recurse=False)))
        return min((self._cells_places[key] for key in keys if key in self._cells_places), default=None)

    def _backward(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        if self._is_first and not self.recorder.in_backward:
            self._begin()
            if not self.holdings.weights:  # It calls no module.
                self.on_listed(self.holdings.meet(None))
            self.holdings.note_their_use(tensors(args[0] if args else kwargs["tensors"]))
            self.before_the_first_backward()
        return original(*args, **kwargs)

    def before_the_first_backward(self) -> None:
        self.holding.frozen.on_dropout = self.holding.frozen.on_draw = None
        self.first_forward.layers = self.layers.layers
        self.write(self.first_forward)

    def conclude_the_inventory(self) -> None:
        track = max(self.recorder.followed, key=lambda track: track.step)
        self.holdings.conclude(track.weights, self.forwards.names())
        self.write(Inventory(self.holdings.listed, self.pairs()))

    def before_step(self, row: Row, optimizer: torch.optim.Optimizer) -> None:
        if not set(self.recorder.tracks[row.optimizer].weights) <= set(self.holdings.weights):
            self.fact(Seen.NOT_LISTED)
        super().before_step(row, optimizer)

    def begin_micro_batch(self) -> None:
        super().begin_micro_batch()
        self.inputs.on = self.is_handed_on(self.step)


class UnderOtherDraws(Listing):
    """Builds the model with other random numbers. At the first backward it reads the sampler and the scheduler ahead,
    and ends.
    """

    def __init__(self, order: Replay, tape: Tape, observers: Observers) -> None:
        super().__init__(order, tape, observers)
        self.inputs = Inputs()
        self._mode, self._schedules = inventory.draw_otherwise(), Schedules()

    def exchange(self, current: Pass, data: Any) -> tuple[Any, Any, int | None]:
        return data, None, None

    def begin_micro_batch(self) -> None:
        pass

    def before_the_first_backward(self) -> None:
        self.tape.save(f"{self.order.role}-{self.rank}", self.holdings.sketches)
        current = self._first_pass
        if current and (size := current.epoch.dataset_size):
            with self.holding.picking_examples():
                if sampled := sampling.read(current.loader, size):
                    self.write(sampled)
        if self.order.schedule_ahead:
            forecasts = self._schedules.forecasts(self._schedules.copies(), self.order.schedule_ahead)
            for name in self._schedules.names():
                self.write(Forecast(forecasts.get(name), name))
        self.optimizers.give_up("This run was only to show the first weights.")


class Recording(Listing, RecordingReplay):
    weights: ListedWeights

    def __init__(self, order: Replay, tape: Tape, observers: Observers) -> None:
        super().__init__(order, tape, observers)
        self.weights = ListedWeights(order, tape, self.optimizers, self.rank, self.holdings)

    def on_listed(self, places: range) -> None:
        self.weights.save_first_values(places)
        for place in places:
            self.know(place, place)

    def end_update(self, step: int) -> None:
        super().end_update(step)
        if step == 1:
            self.conclude_the_inventory()
            self.weights.save_the_inventory()


class OtherCommand(Listing):
    """It runs in its own layout, on the cell's weights, and divides each of the cell's updates as it would its own."""

    weights: MatchedWeights
    inputs: InputMatcher

    def __init__(self, order: Replay, tape: Tape, observers: Observers) -> None:
        super().__init__(order, tape, observers)
        self.weights = MatchedWeights(order, tape, self.optimizers, self.rank, self.holdings)
        self.inputs = InputMatcher(self.write, order.by_index, order.replaces_inputs)
        self._shares: tuple[int, list[Share]] = (0, [])  # those that were last read, and their update
        self._all_fed = True  # the inputs of this update so far

    def on_begin(self) -> None:
        operations.Operations(self._before_operation, lambda *_: None).__enter__()

    def _before_operation(self, name: str, arguments: Any) -> None:
        if not (self.forwards.depth or self.recorder.in_backward):
            self.inputs.operation(name, arguments)

    def on_listed(self, places: range) -> None:
        self.weights.match(places)
        for pair in self.weights.pairs:
            self.know(pair.other, pair.own)

    def pairs(self) -> list[Pair]:
        return self.weights.pairs

    def _shares_of(self, step: int) -> list[Share]:
        if self._shares[0] != step:
            self._shares = (step, self.tape.shares(step, None))
        return self._shares[1]

    def _sizes(self, step: int) -> list[list[int]]:
        """Of each rank's micro-batches, as this command's own run had them."""
        return self.order.sizes[min(step, len(self.order.sizes)) - 1]

    def _rows(self, step: int, number: int) -> range | None:
        """Those of the cell's update that make this rank's micro-batch with this number."""
        cells = examples.in_turn([share.sizes for share in self._shares_of(step)])
        slots = [[(rank, n, size) for n, size in enumerate(own)] for rank, own in enumerate(self._sizes(step))]
        order = examples.in_turn(slots)
        parts = examples.divided(cells, [size for _, _, size in order]) if cells else []
        return next((rows for slot, rows in zip(order, parts, strict=False) if slot[:2] == (self.rank, number)), None)

    def exchange(self, current: Pass, data: Any) -> tuple[Any, Any, int | None]:
        if not (self.order.by_index and current.epoch.number in self.order.passes):
            return data, None, None
        counts = [len(ranks[self.rank]) for ranks in self.order.sizes]
        step, number = destination(current, self.step, len(self.loaders.taken), counts)
        rows = self._rows(step, number)
        indices = [index for some in examples.in_turn([s.indices for s in self._shares_of(step)]) for index in some]
        if not rows or len(indices) < rows.stop:
            return data, None, None
        return examples.batch_of(current.loader, indices[rows.start : rows.stop]), (step, number), len(rows)

    def begin_micro_batch(self) -> None:
        super().begin_micro_batch()
        shares = self._shares_of(self.step) if self.inputs.on else []
        one_each = all(len(share.sizes) == len(share.micro_batches) for share in shares)
        cells = examples.in_turn([list(zip(share.micro_batches, share.sizes, strict=False)) for share in shares])
        self.inputs.expect(self.step, cells, self._rows(self.step, self.backwards) if one_each else None)

    def end_micro_batch(self, event: Backward) -> None:
        self._all_fed &= self.inputs.fed

    def end_update(self, step: int) -> None:
        count = len(self._sizes(step)[self.rank])
        fed = self._all_fed and self.backwards == count
        if self.order.by_index:
            fed = [batch.note for batch in self.loaders.taken] == [(step, number) for number in range(count)]
        if fed and self.is_handed_on(step):
            self.write(Fed(step))
        self._all_fed = True
        if step == 1:
            self.conclude_the_inventory()
            self.weights.forget_first_values()
