"""The run that goes on to a script's end, with the middle of each epoch cut out. Nothing else is steered."""

import ast
import contextlib
import operator
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import FrameType
from typing import Any

from torch.utils.data import DataLoader

from sweepgrad.audit.observers.loaders import Call, Loaders, Pass
from sweepgrad.audit.replay import loops
from sweepgrad.audit.replay.epochs import Epochs
from sweepgrad.ledger import Epoch, Replay
from sweepgrad.ledger.collectives import LimitInReach
from sweepgrad.measure.patching import users_frames

# Of training, with a cut and without. An audit must not turn into the whole job.
MOST_SECONDS, MOST_SECONDS_UNCUT = 8, 15
OTHER_LENGTH = 2  # A loader that is this many times longer or shorter than the main run's is for something else.


class Shortening(Epochs):
    def __init__(
        self,
        order: Replay,
        like: Epoch | None,
        loaders: Loaders,
        stop: Callable[[], None],
        write: Callable[[Any], None],
    ) -> None:
        """`like` is a pass of this rank's main run. `stop` ends this run at its next backward."""
        super().__init__(order, write, lambda *fact: None)
        self.like, self.loaders, self.stop = like, loaders, stop
        self.start = max(order.compared, default=0) * order.window
        self._loop = loops.at(like.site) if like else loops.Loop()
        self._distances: list[float | None] = []  # from each of its limits and switches, one update before the cut
        self._covered = True
        self._deadline: float | None = None
        loaders.hooks = self

    def _is_for_training(self, loader: DataLoader, length: int | None) -> bool:
        if not (self.cut and self.like and self.like.batches and length):
            return False
        as_long = 1 / OTHER_LENGTH < length / self.like.batches < OTHER_LENGTH
        return as_long and self.loaders._made_at.get(id(loader.dataset)) == self.like.made_at

    def _length(self, original: Call, loader: DataLoader) -> int:
        length = original(loader)
        if not self._is_for_training(loader, length):
            return length
        vars(loader)["_sweepgrad_length"] = length
        return max(1, length - self.cut)

    def _whole_length(self, current: Pass) -> int | None:
        return vars(current.loader).get("_sweepgrad_length", current.epoch.batches)

    def _is_cut(self, current: Pass) -> bool:
        return self._is_for_training(current.loader, self._whole_length(current))

    @contextlib.contextmanager
    def around_loader(self, current: Pass, beginning: bool) -> Iterator[None]:
        if not current.fetched and (beginning or not current.loader.num_workers) and self._is_cut(current):
            current.epoch = replace(current.epoch, batches=self._whole_length(current))
            self.beginning = current
            if (current.epoch.batches or 0) <= self.start + self.cut:  # It would lose fewer than other ranks do.
                self.stop()
        try:
            yield
        finally:
            self.beginning = None

    def exchange(self, current: Pass, data: Any) -> tuple[Any, Any, int | None]:
        if current.fetched == self.start - self.order.window and self._is_cut(current):
            self._distances = self._measure_the_distances()
        if current.fetched == self.start and self._is_cut(current):
            if self._skips_a_limit(ahead=self.jumped + (current.epoch.batches or 0)):
                self.write(LimitInReach())
            self.jumped += self.cut
            current.fetched += self.cut
        if self._deadline is None and self.loaders.training:
            self._deadline = time.monotonic() + (MOST_SECONDS if self.cut else MOST_SECONDS_UNCUT)
        if self._deadline and time.monotonic() > self._deadline:
            self.stop()
        return data, None, None

    def _skips_a_limit(self, ahead: int) -> bool:
        """Whether the two sides of one would meet within that many batches, at the pace of the last update."""
        for before, now in zip(self._distances, self._measure_the_distances(), strict=True):
            if before is None or now is None:
                return True
            if now != before and 0 <= now / (before - now) * self.order.window <= ahead:
                return True
        return False

    def _measure_the_distances(self) -> list[float | None]:
        file, _ = loops.place(self.like.site if self.like else None)
        frames = [frame for frame in users_frames() if frame.f_code.co_filename.endswith(file)]
        limits = [_distance(limit, frames[0], float) if frames else None for limit in self._loop.limits]
        # A switch on anything but whole numbers does not count batches.
        switches = [_distance(switch, frames[0], operator.index) if frames else None for switch in self._loop.switches]
        return limits + [distance or 0.0 for distance in switches]


def _distance(limit: ast.Compare, frame: FrameType, number: Callable[[Any], float]) -> float | None:
    """Between its two sides. None if that cannot be told; a side that is None is a limit that was not set."""
    try:
        codes = [compile(ast.Expression(side), "<limit>", "eval") for side in (limit.left, *limit.comparators)]
        left, right = (eval(code, frame.f_globals, frame.f_locals) for code in codes)
        return 0.0 if left is None or right is None else number(right) - number(left)
    except Exception:
        return None
