"""Find the updates of a script that has no optimizer: its weights have changed since the last backward."""

import numpy as np

from sweepgrad.audit.observers.optimizers import Optimizers
from sweepgrad.ledger import Sketch
from sweepgrad.measure.recorder import Recorder
from sweepgrad.measure.sketch import Sketcher


class StepsByHand:
    def __init__(self, recorder: Recorder, optimizers: Optimizers) -> None:
        self.recorder, self.optimizers = recorder, optimizers
        self.norm = 0.0  # of the gradient after the last backward
        self._sketcher: Sketcher | None = None  # A replay's own reads nothing in most updates.
        self._before: tuple[Sketch, Sketch] | None = None  # the weights then: by `_sample`, and as a row holds them

    def after_backward(self) -> None:
        if self.optimizers.by_hand and self.recorder.tracks:
            track = self.recorder.tracks[0]
            self._before, self.norm = (self._sample(), track.sketch("used")), track.norm()

    def look(self) -> None:
        """Call it before whatever may begin the next update: a batch, a forward, a backward, or the script's end."""
        if self._before is None or self.optimizers.by_hand is None or self.recorder.in_backward:
            return
        sample, weights = self._before
        if not self.recorder.tracks[0].backwards:  # Something has stepped since.
            return
        if not np.array_equal(self._sample(), sample, equal_nan=True):
            self._before = None
            self.recorder.stepped_by_hand(self.optimizers.by_hand, weights)

    def _sample(self) -> Sketch:
        values = [weight.values() for weight in self.recorder.tracks[0].weights]
        if self._sketcher is None or len(self._sketcher.strides) != len(values):
            self._sketcher = Sketcher.of(values)
        return self._sketcher(values)
