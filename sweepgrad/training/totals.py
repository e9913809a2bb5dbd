"""The running totals of a cell. A checkpoint keeps them."""

import math
import zlib
from dataclasses import dataclass, field

from sweepgrad.folder.files import Json
from sweepgrad.training.data import GlobalBatch
from sweepgrad.training.figures import Measured

LR_KEPT = 256  # updates whose learning rate goes into the ledger


@dataclass
class Totals:
    step: int = 0
    examples_seen: int = 0
    largest: int = 0
    clipped: int = 0
    skipped: int = 0
    syncs: int = 0
    stepped: int = 0  # updates that had something to count
    seconds: float = 0.0  # of all updates
    timed: int = 0
    timed_examples: int = 0
    timed_seconds: float = 0.0
    timed_squares: float = 0.0
    timed_loading: float = 0.0  # seconds
    loading: float = 0.0  # seconds, of all updates
    timed_parts: dict[str, float] = field(default_factory=dict)  # seconds of communication and of the optimizer
    compiling: float = 0.0  # seconds, until the last checkpoint
    stream: int | None = None  # a hash of one example of each update, if they come from a stream
    highest_lr: float = 0.0
    lr: list[float] = field(default_factory=list)
    loss: float = math.nan
    diverged_at: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    ledger: list[str] = field(default_factory=list)

    def add(
        self, update: GlobalBatch, measured: Measured, lr: float, seconds: float, parts: dict[str, float] | None
    ) -> None:
        """`parts` are those of the seconds, or None if this update is not timed."""
        self.step, self.largest = update.step, max(self.largest, update.examples)
        self.examples_seen += update.examples
        self.clipped += measured.clipped
        self.skipped += measured.skipped
        self.seconds += seconds
        self.loading += update.loading_seconds
        self.highest_lr = max(self.highest_lr, lr)
        if update.digest is not None:
            self.stream = zlib.crc32(update.digest.to_bytes(4), self.stream or 0)
        if len(self.lr) < LR_KEPT:
            self.lr.append(lr)
        if update.count:
            self.loss = measured.loss
            # The mean of an empty selection is NaN, and leaves the gradient finite.
            finite = math.isfinite(self.loss) or 0 < measured.grad_norm < math.inf
            self.diverged_at = None if finite else self.diverged_at or self.step
            self.stepped += 1
            self.syncs += measured.syncs
        if update.count and parts is not None:
            self.timed_parts |= {name: self.timed_parts.get(name, 0.0) + own for name, own in parts.items()}
            self.timed += 1
            self.timed_examples += update.examples
            self.timed_seconds += seconds
            self.timed_squares += seconds**2
            self.timed_loading += update.loading_seconds

    def speed(self) -> Json:
        examples, seconds, loading, error = self.examples_seen, self.seconds, self.loading, None
        if self.timed >= 2:
            examples, seconds, loading = self.timed_examples, self.timed_seconds, self.timed_loading
            mean = seconds / self.timed
            error = math.sqrt(max(0.0, self.timed_squares / self.timed - mean**2) / (self.timed - 1)) / mean
        return {
            "samples_per_second": examples / seconds,
            "speed_error": error,
            "loading_samples_per_second": examples / loading if loading else None,
        } | (self._parts() if self.timed else {})

    def _parts(self) -> Json:
        parts = {name: self.timed_parts.get(name, 0.0) for name in ("communication", "optimizer")}
        parts |= {"compute": max(0.0, self.timed_seconds - sum(parts.values())), "data": self.timed_loading}
        return {f"{name}_seconds": seconds / self.timed for name, seconds in parts.items()}
