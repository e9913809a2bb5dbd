"""Find a checkpoint among the files that the unbroken run writes. Rank 0 looks before each step, while the rest wait.

No library's way of saving is followed. A checkpoint is a file in which the bytes of the trained weights are found.
"""

import os
import time
from collections import deque
from collections.abc import Sequence
from enum import IntEnum

import torch

from sweepgrad.audit.resume.orders import ResumeOrders, kind_of
from sweepgrad.diagnosis.evidence.resume.runs import is_within
from sweepgrad.folder.round import IN_MEMORY, Heartbeat
from sweepgrad.ledger.resumes import Written
from sweepgrad.measure.weights import Weight
from sweepgrad.sandbox.files.calls import IN_THE_BACKGROUND
from sweepgrad.sandbox.files.written import Change, WrittenFiles
from sweepgrad.sandbox.outside import Outside

LOOK_BACK = 32  # updates. A checkpoint that is written in the background may be this much older than its files.
SAMPLE = 8  # elements of a weight, which no other file holds by chance
LEAST_BYTES = 12  # of such a sample
QUIET_S, PAUSE_S = 1.0, 0.05  # A save in the background is over once no file has changed for the first of these.
MOST_WAITS = 8  # for such a save. A DataLoader's workers may write all the time.
LONGEST_WAIT_S = 120


class Likeness(IntEnum):
    """Of some new files to the checkpoint that is looked for."""

    NONE = 0
    LARGE_ENOUGH = 1  # They may hold the weights compressed, or in another type.
    HAS_WEIGHTS = 2  # but they are not the files that the words name
    CERTAIN = 3


class Checkpoints:
    def __init__(
        self, outside: Outside[WrittenFiles], orders: ResumeOrders, named: list[str], heartbeat: Heartbeat
    ) -> None:
        self.outside, self.orders, self.named, self.heartbeat = outside, orders, named, heartbeat
        self.best = Likeness.NONE
        self.moment: int | None = None  # of the best
        self.weights_of = 0  # the moment whose weights it holds
        self.files: list[Written] = []  # as they were then
        self.saved_first = False
        self._files: dict[str, Written] = {}
        self._first: dict[Weight, bytes] = {}
        self._samples: deque[tuple[int, bytes]] = deque(maxlen=LOOK_BACK)  # with their moments, the newest first
        self._kinds: set[str] = set()  # of the best one's files with weights
        self._background = self._waits = 0

    @property
    def later(self) -> list[str]:
        return sorted(self._files.keys() - {file.path for file in self.files})

    def look(self, moment: int, weights: Sequence[Weight], is_a_better_time: bool) -> bool:
        """Whether the files, as they are now, are the best so far to resume from."""
        self._sample(moment, weights)
        changes = self._new_files()
        if moment == 0:
            first = [sample for sample in self._first.values() if _is_telling(sample)][:1]
            self.saved_first = any(self._first_within(change, first) is not None for change in changes)
        held = self._note(changes, moment)
        likeness = self._likeness(changes, held, sum(weight.size for weight in weights)) if moment else Likeness.NONE
        kinds = set(map(kind_of, held))
        is_the_same_again = likeness == Likeness.CERTAIN and kinds >= self._kinds
        if likeness <= self.best and not (is_the_same_again and is_a_better_time):
            return False
        self._kinds = kinds
        self.best, self.moment, self.files = likeness, moment, list(self._files.values())
        self.weights_of = max(held.values(), default=moment)
        return True

    def look_at_the_end(self, moment: int, weights: Sequence[Weight]) -> bool:
        """Whether it saved its weights since the last look."""
        if self.best < Likeness.HAS_WEIGHTS:
            self._sample(moment, weights)
        else:
            self._samples.clear()  # Only the new files' names matter.
        return bool(self._note(self.outside.call(WrittenFiles.changes), moment))

    def _sample(self, moment: int, weights: Sequence[Weight]) -> None:
        """Of a weight that training has changed, so that the model that the run began with is no checkpoint."""
        if moment == 0:
            self._first = {weight: _head(weight) for weight in reversed(weights)}
        for weight, first in self._first.items():
            if _is_telling(sample := _head(weight)) and sample != first:
                self._samples.appendleft((moment, sample))
                return

    def _new_files(self) -> list[Change]:
        """If another thread or process has written any, this waits until it is done."""
        changes = self.outside.call(WrittenFiles.changes)
        notes = [note for note in self.heartbeat.round.notes(IN_THE_BACKGROUND) if not _is_in_memory(note["path"])]
        new = {change.path: change for change in changes if not (change.appended or _is_in_memory(change.path))}
        if not new or len(notes) == self._background or self._waits == MOST_WAITS:
            return [change for change in changes if not change.appended]
        self._waits += 1
        began = changed = time.monotonic()
        while (now := time.monotonic()) - changed < QUIET_S and now - began < LONGEST_WAIT_S:
            time.sleep(PAUSE_S)
            self.heartbeat.beat()
            for change in self.outside.call(WrittenFiles.changes):
                if not _is_in_memory(change.path) and (change.path in new or not change.appended):
                    new[change.path], changed = change, time.monotonic()
        self._background = sum(not _is_in_memory(n["path"]) for n in self.heartbeat.round.notes(IN_THE_BACKGROUND))
        return [change for change in new.values() if os.path.lexists(change.path)]

    def _first_within(self, change: Change, samples: list[bytes]) -> int | None:
        return self.outside.call(WrittenFiles.first_within, change.path, samples) if samples else None

    def _note(self, changes: list[Change], moment: int) -> dict[str, int]:
        """The files among these that hold weights, each with the moment that those are of."""
        held, samples = {}, [sample for _, sample in self._samples]
        for change in changes:
            if (place := self._first_within(change, samples)) is not None:
                held[change.path] = self._samples[place][0]
            self._files[change.path] = Written(change.path, moment, change.modified, held.get(change.path))
        return held

    def _likeness(self, changes: list[Change], held: dict[str, int], elements: int) -> Likeness:
        """`elements`: of the trained weights. No form of them takes less than a byte for each."""
        new = [change for change in changes if kind_of(change.path) not in self.orders.passed_over]
        has_weights = any(change.path in held for change in new)
        is_large = sum(change.size for change in new if not _is_in_memory(change.path)) >= elements
        if not self._samples:  # Nothing has been learned yet, so weights that are not loaded would not show.
            return Likeness.LARGE_ENOUGH if is_large else Likeness.NONE
        saved = is_large or any(file.weights_of is not None for file in self._files.values())
        if saved and any(is_within(change.path, self.orders.missed) for change in changes):
            return Likeness.CERTAIN
        if is_large and any(change.path in self.named for change in new):
            return Likeness.CERTAIN
        if has_weights and (not self.named or any(is_within(change.path, self.named) for change in new)):
            return Likeness.CERTAIN
        if has_weights:
            return Likeness.HAS_WEIGHTS
        return Likeness.LARGE_ENOUGH if is_large else Likeness.NONE


def _head(weight: Weight) -> bytes:
    values = weight.values() if weight.built else None
    if values is None or values.layout != torch.strided or not values.is_contiguous() or not values.numel():
        return b""
    return values.reshape(-1)[:SAMPLE].clone().view(torch.uint8).numpy(force=True).tobytes()


def _is_telling(sample: bytes) -> bool:
    return len(sample) >= LEAST_BYTES and len(set(sample)) > len(sample) // 4


def _is_in_memory(path: str) -> bool:
    """A DataLoader's workers hand their batches over in such files."""
    return path.startswith(f"{IN_MEMORY}/torch_")
