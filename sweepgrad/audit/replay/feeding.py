"""Every replay but the exact one. It trains on the examples from the tape, in place of its own."""

from collections.abc import Callable
from typing import Any

import torch

from sweepgrad.audit.observers.loaders import Pass
from sweepgrad.audit.replay import operations
from sweepgrad.audit.replay.examples import ExampleFeeder, destination
from sweepgrad.audit.replay.inputs import InputFeeder
from sweepgrad.audit.replay.steering import Observers, Steering
from sweepgrad.audit.replay.tape import Fetched, MicroBatch, Share, Tape
from sweepgrad.ledger import Backward, Fed, Replay, Role
from sweepgrad.measure.patching import wrap


class FedReplay(Steering):
    inputs: InputFeeder

    def __init__(self, order: Replay, tape: Tape, observers: Observers) -> None:
        super().__init__(order, tape, observers)
        self.examples, self.inputs = ExampleFeeder(self.holding), InputFeeder(order.role, padded=bool(order.passes))
        self._shares: tuple[int, list[Share]] = (0, [])  # those that were last read, and their update
        self._all_fed = True  # So far in this update, the followed gradient has had none of the script's own inputs.
        self._inputs_fed: list[bool] = []  # for each backward that had an input of its own
        if order.scales:
            wrap(torch.amp.GradScaler, "scale", self._scale)
            self.optimizers.engines.wanted_scale = self._settled_scale

    def on_begin(self) -> None:
        if self.order.at_the_model:
            operations.Operations(self._before_operation, self._after_operation).__enter__()

    def _before_operation(self, name: str, arguments: Any) -> None:
        if not (self.forwards.depth or self.recorder.in_backward):
            self.inputs.operation(name, arguments)

    def _after_operation(self, name: str, arguments: Any, result: Any) -> None:
        if not (self.forwards.depth or self.recorder.in_backward):
            self.inputs.follow(name, arguments, result)

    def _settled_scale(self) -> float | None:
        """The loss scale that the cell had, and not the one that a scaler starts from."""
        scales, compared = self.order.scales, self.order.compared
        return scales[compared.index(self.step)] if scales and self.step in compared else None

    def _scale(self, original: Callable[..., Any], scaler: Any, *args: Any, **kwargs: Any) -> Any:
        if (scale := self._settled_scale()) and scaler.is_enabled():
            scaler.load_state_dict(scaler.state_dict() | {"scale": scale})
        return original(scaler, *args, **kwargs)

    def _shares_of(self, step: int) -> list[Share]:
        """Every rank's for the twin, and otherwise this rank's own."""
        if self._shares[0] != step:
            self._shares = (step, self.tape.shares(step, None if self.order.alone else self.rank))
        return self._shares[1]

    # From a DataLoader

    def exchange(self, current: Pass, data: Any) -> tuple[Any, Any, int | None]:
        if self.trains(current):
            self.epochs.fetched(current)
        if current.epoch.number not in self.order.passes:
            return data, None, None
        counts = [self._own_batches(count) for count in self.order.batches or [1]]
        step, number = destination(current, self.step, len(self.loaders.taken), counts)
        parts = self._parts(step, number)
        joined = self.examples.batch(current.loader, parts) if parts else None
        if joined is None:
            return data, None, None
        batch, size = joined
        return batch, (step, number), size

    def _own_batches(self, count: int) -> int:
        """For an update in which a rank of the cell took `count`. One optimizer's may span several of another's."""
        if not self.order.alone:
            return count
        return 1 if self.order.optimizer is None else -(-count // self.order.joined)

    def _parts(self, step: int, number: int) -> list[Fetched]:
        """The cell's batches that go into this run's batch with this number."""
        if not self.order.alone:
            wanted = slice(number, number + 1)
        elif self.order.optimizer is None:
            wanted = slice(None)
        else:
            wanted = slice(number * self.order.joined, (number + 1) * self.order.joined)
        shares = self._shares_of(step)[:1] if self.order.role == Role.SHARE else self._shares_of(step)
        parts = [batch for share in shares for batch in share.batches[wanted]]
        if self.order.role in (Role.PIECE, Role.LAST_PIECE):
            return parts[:1] if self.order.role == Role.PIECE else parts[-1:]
        return parts[:1] * len(parts) if self.order.role == Role.COPIES else parts

    # At the model

    def begin_micro_batch(self) -> None:
        super().begin_micro_batch()
        self.inputs.fed = False
        if self.inputs.on:
            self.inputs.micro_batches = self._micro_batches()

    def _micro_batches(self) -> list[MicroBatch]:
        """The cell's that this run's next one stands for."""
        shares, next_one = self._shares_of(self.step), slice(self.backwards, self.backwards + 1)
        if self.order.alone and self.order.optimizer is not None:
            groups = [group for share in shares for group in share.for_the_twin(self.order.joined)[next_one]]
            return [micro for group in groups for micro in group]
        every = [micro for share in shares for micro in share.micro_batches]
        if self.order.role == Role.LAST_PIECE:
            return every[::-1]
        return every if self.order.alone else every[next_one]

    def end_micro_batch(self, event: Backward) -> None:
        fed = self.inputs.fed
        if self.order.optimizer is not None and self.inputs.first is None:
            # A generator's backward may need nothing but what its critic's was given.
            fed = bool(self._inputs_fed) and all(self._inputs_fed)
        else:
            self._inputs_fed.append(fed)
        if not event.reaches or self.order.optimizer in event.reaches:
            self._all_fed &= fed

    def end_update(self, step: int) -> None:
        shares = self._shares_of(step) if self.is_handed_on(step) else []
        if shares and self._had_only_the_cells_examples(step, shares):
            self.write(Fed(step, self.examples.uses_the_batch))
        self._all_fed, self._inputs_fed = True, []

    def _had_only_the_cells_examples(self, step: int, shares: list[Share]) -> bool:
        if self.order.at_the_model:
            had_them_twice = self.order.alone and self.order.optimizer is None and self.backwards > 1
            return self._all_fed and not had_them_twice
        count = self._own_batches(max(len(share.batches) for share in shares))
        wanted = [(step, number) for number in range(count)]
        return all(share.batches for share in shares) and [batch.note for batch in self.loaders.taken] == wanted
