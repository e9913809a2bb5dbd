"""The cell's exact replay. It puts each compared update's examples on the tape, and notes lines that a fix may need."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from sweepgrad.audit.observers.loaders import Pass
from sweepgrad.audit.replay import operations
from sweepgrad.audit.replay.examples import ExampleRecorder
from sweepgrad.audit.replay.inputs import InputRecorder
from sweepgrad.audit.replay.steering import Observers, Steering
from sweepgrad.audit.replay.tape import Share, Tape
from sweepgrad.ledger import Backward, Kept, Replay, Seen
from sweepgrad.runtime.modes import without_our_modes

MOST_BYTES = 2**30  # that one rank keeps of the updates that only the watched number needs


class RecordingReplay(Steering):
    inputs: InputRecorder

    def __init__(self, order: Replay, tape: Tape, observers: Observers) -> None:
        super().__init__(order, tape, observers)
        self.examples, self.inputs = ExampleRecorder(self.holding, self.fact), InputRecorder(self.fact)
        self._share = Share()

    def on_begin(self) -> None:
        operations.Operations(self._before_operation, self._after_operation).__enter__()

    @contextlib.contextmanager
    def around_loader(self, current: Pass, beginning: bool) -> Iterator[None]:
        with super().around_loader(current, beginning):
            earlier = self.examples.wanted
            self.examples.wanted = earlier or self.trains(current)
            try:
                yield
            finally:
                self.examples.wanted = earlier

    @contextlib.contextmanager
    def around_forward(self, module: nn.Module, arguments: Any) -> Iterator[None]:
        """The lines within a model have been seen in the first update."""
        with super().around_forward(module, arguments), contextlib.ExitStack() as stack:
            if self.step > 1:
                stack.enter_context(without_our_modes(keep_the_dispatch_mode=True))
            yield

    def exchange(self, current: Pass, data: Any) -> tuple[Any, Any, int | None]:
        if self.trains(current):
            self.epochs.fetched(current)
        return *self.examples.unwrap(data), None

    def begin_micro_batch(self) -> None:
        super().begin_micro_batch()
        self.inputs.kept = {}

    def end_micro_batch(self, event: Backward) -> None:
        self._share.micro_batches.append(self.inputs.kept)
        self._share.reaches.append(tuple(event.reaches or ()))
        self._share.sizes += [piece.size or piece.shape[0] for piece in event.pieces]
        self._share.indices += [piece.indices or [] for piece in event.pieces]

    def end_update(self, step: int) -> None:
        batches = [batch.note for batch in self.loaders.taken]
        if step in self.order.compared or (self.is_handed_on(step) and self.tape.written < MOST_BYTES):
            self._share.batches = batches if all(batches) else []
            self._share.is_a_peers = any(self.rank in track.peers[1:] for track in self.recorder.tracks)
            self.tape.save_share(step, self.rank, self._share)
        self.write(Kept(step, len(batches)))
        self._share, self.inputs.variables = Share(), {}

    def _before_operation(self, name: str, arguments: Any) -> None:
        if self.recorder.in_backward:
            return
        if self.inputs.on and not self.forwards.depth:
            self.inputs.operation(name, arguments)
        rescales = name in operations.RESCALING and self.step == 1
        if rescales and (found := operations.rescaling(name, arguments, self.recorder.tracks)):
            self.fact(Seen.RESCALED, list(found), each_site=True)
        if self.state and (address := operations.written_to(name, arguments)):
            if address in self.state.addresses:
                self.fact(Seen.STATE_CHANGED)
            elif address in self.state.addresses_of_weights and not self.recorder.in_step:
                self.fact(Seen.WEIGHTS_CHANGED, each_site=True)

    def _after_operation(self, name: str, arguments: Any, result: Any) -> None:
        if self.order.at_the_model and not self.forwards.depth:
            self.inputs.follow(name, arguments, result)
