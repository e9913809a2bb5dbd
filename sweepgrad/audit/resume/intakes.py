"""Note what goes into each backward: which examples, and which random numbers."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.utils.data.dataloader import _BaseDataLoaderIter

from sweepgrad.audit.observers.forwards import examples_among
from sweepgrad.audit.observers.loaders import Batch, Loaders, Pass, content_of
from sweepgrad.audit.resume import holders
from sweepgrad.audit.resume.chance import Chance
from sweepgrad.audit.resume.samplers import Samplers
from sweepgrad.ledger import Backward
from sweepgrad.ledger.resumes import Drawn, Intake, RestOfEpoch
from sweepgrad.measure.patching import wrap
from sweepgrad.runtime.batches import tensors_within
from sweepgrad.runtime.modes import without_our_modes
from sweepgrad.runtime.shards import local


@dataclass
class FirstForward:
    """Of a micro-batch."""

    inputs: int
    examples: int | None  # a hash of the input that holds them
    random: dict[str, int]
    given: dict[str, int]
    training: bool
    latest: dict[int, Batch] = field(default_factory=dict)  # that each pass had fetched by then, by its number


class Intakes:
    def __init__(self, loaders: Loaders, chance: Chance, resumed: bool) -> None:
        self.loaders, self.chance, self.resumed = loaders, chance, resumed
        self.taken: list[Intake] = []
        self.samplers = Samplers()
        self.forward: FirstForward | None = None
        self._drew: dict[Drawn, set[str]] = defaultdict(set)  # in this micro-batch
        self._in_a_pass: dict[tuple[int, Drawn], set[str]] = defaultdict(set)
        self._workers: dict[int, bool] = {}
        self._pass: Pass | None = None  # that is being asked for a batch
        self._adopted: set[int] = set()
        loaders.hooks = self
        wrap(_BaseDataLoaderIter, "_next_index", self._next_index)
        chance.from_now_into(self._drew[Drawn.BEFORE])

    @contextlib.contextmanager
    def around_loader(self, current: Pass, beginning: bool) -> Iterator[None]:
        """As it begins, a pass draws a seed for its workers, even if it has none."""
        self._adopt(current.loader.dataset, current.loader)
        self._workers[current.epoch.number] = current.loader.num_workers > 0
        outer, self._pass = self._pass, current
        try:
            with self.chance.into(set() if beginning else self._in_a_pass[current.epoch.number, Drawn.LOADING]):
                yield
        finally:
            self._pass = outer

    def exchange(self, current: Pass, data: Any) -> tuple[Any, None, None]:
        return data, None, None

    def _next_index(self, original: Callable[..., Any], iterator: Any) -> Any:
        with self.chance.into(self._in_a_pass[self._pass.epoch.number, Drawn.PICKING] if self._pass else set()):
            batch = original(iterator)
        if self._pass and self._in_a_pass[self._pass.epoch.number, Drawn.PICKING]:
            self.samplers.note(self._pass.epoch.number, iterator._sampler_iter, batch)
        return batch

    def rest_of_the_epoch(self, moment: int) -> RestOfEpoch | None:
        """Of the pass that this moment's examples came from, if it picks them at random."""
        own = (intake for intake in self.taken if intake.moment >= moment and intake.epoch is not None)
        first = next(own, None)
        return self.samplers.rest(first.epoch or 0) if first and first.drew[Drawn.PICKING] else None

    def _adopt(self, thing: Any, *more: Any) -> None:
        if id(thing) not in self._adopted:
            self._adopted.add(id(thing))
            self.chance.adopt(thing, *more, *holders.variables().values())

    @contextlib.contextmanager
    def around_forward(self, module: nn.Module, arguments: Any, moment: int) -> Iterator[None]:
        if self.forward is None:
            self._adopt(module)
            self.forward = self._first_forward(module, arguments, moment)
        self.chance.from_now_into(self._drew[Drawn.MODEL])
        try:
            yield
        finally:
            self.chance.from_now_into(self._drew[Drawn.AFTER])

    @without_our_modes()
    def _first_forward(self, module: nn.Module, arguments: Any, moment: int) -> FirstForward:
        tensors = [local(tensor) for tensor in tensors_within(arguments) if not tensor.is_nested]
        inputs, examples = hash(tuple(map(content_of, tensors))), examples_among([t for t in tensors if t.dim()])
        random = self.chance.states()
        if not self.resumed:
            self.chance.keep(moment, inputs)
        return FirstForward(
            inputs,
            None if examples is None else content_of(examples),
            random,
            self.chance.give(inputs) if self.resumed else random,
            any(part.training for part in module.modules()),
            {one.epoch.number: one.waiting[-1] for one in self.loaders.passes if one.waiting},
        )

    def after_backward(self, event: Backward, moment: int, adds_to_a_gradient: bool) -> None:
        now = self.chance.states()
        forward, self.forward = self.forward or FirstForward(0, None, now, now, True), None
        rows = [row for piece in event.pieces for row in piece.inputs]
        batch = self._batch(event, forward)
        intake = Intake(
            moment,
            rows=hash(tuple(rows)) if rows else None,
            whole=hash((forward.inputs, *(batch.rows if batch else ()))),
            size=sum(piece.size or piece.shape[0] for piece in event.pieces),
            random=forward.random,
            given=forward.given,
            drew={when: sorted(names) for when, names in self._drew.items() if names},
            loss=event.loss,
            in_eval_mode=any(piece.in_eval_mode for piece in event.pieces),
            adds_to_a_gradient=adds_to_a_gradient,
            site=batch.epoch.site if batch else event.site,
        )
        if batch:
            number = batch.epoch.number
            intake.epoch, intake.dataset_size, intake.indices = number, batch.epoch.dataset_size, batch.indices
            intake.labels = hash(tuple(batch.labels)) if batch.labels and len(set(batch.labels)) > 1 else None
            intake.workers = self._workers.get(number, False)
            intake.drew |= {when: sorted(self._in_a_pass[number, when]) for when in (Drawn.PICKING, Drawn.LOADING)}
        self.taken.append(intake)
        self._drew = defaultdict(set)
        self.chance.from_now_into(self._drew[Drawn.BEFORE])

    def _batch(self, event: Backward, forward: FirstForward) -> Batch | None:
        """If the input is not found in a batch, the loaders guess the oldest, which a resumed run may have skipped."""
        first = next((piece for piece in event.pieces if piece.epoch is not None), None)
        if first is None:
            return None
        claimed = next((batch for batch in reversed(self.loaders.taken) if batch.rows is first.contents), None)
        if claimed and forward.examples in claimed.contents:
            return claimed
        return forward.latest.get(first.epoch or 0, claimed)
