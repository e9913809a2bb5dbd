"""Note which of torch's tools a script uses, and where. A fix then points at the line, and does not advise what the
script already does.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.utils.data import DistributedSampler

from sweepgrad.ledger import Seen
from sweepgrad.measure.patching import wrap
from sweepgrad.measure.recorder import Recorder
from sweepgrad.runtime.randomness import HALF

Call = Callable[..., Any]


class Habits:
    def __init__(self, recorder: Recorder, fact: Callable[..., None]) -> None:
        self.recorder, self.fact = recorder, fact
        self._scheduler_steps = 0
        wrap(DistributedSampler, "__init__", partial(self._noting, Seen.USES, "DistributedSampler"))
        wrap(DistributedSampler, "set_epoch", partial(self._noting, Seen.USES, "set_epoch"))
        wrap(torch.nn.parallel.DistributedDataParallel, "__init__", partial(self._noting, Seen.USES, "DDP"))
        wrap(LRScheduler, "__init__", partial(self._noting, Seen.SCHEDULER, True))
        wrap(LRScheduler, "step", partial(self._scheduler_step, Seen.SCHEDULER_STEP))
        wrap(ReduceLROnPlateau, "step", partial(self._scheduler_step, Seen.SCHEDULE_FOLLOWS_A_METRIC))
        wrap(torch.autocast, "__enter__", self._autocast)
        for name in ("to", "half", "bfloat16"):
            wrap(torch.nn.Module, name, self._cast)

    def _noting(self, name: Seen, value: Any, original: Call, *args: Any, **kwargs: Any) -> Any:
        self.fact(name, value)
        return original(*args, **kwargs)

    def _scheduler_step(self, name: Seen, original: Call, *args: Any, **kwargs: Any) -> Any:
        if self.recorder.tracks:  # A scheduler also steps once when it is built.
            self.fact(name)
            self._scheduler_steps += self.recorder.step == 1
        return original(*args, **kwargs)

    def _autocast(self, original: Call, context: torch.autocast) -> Any:
        if context._enabled:
            self.fact(Seen.AUTOCAST)
        return original(context)

    def _cast(self, original: Call, module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        before = {parameter.dtype for parameter in module.parameters()}
        result = original(module, *args, **kwargs)
        if {parameter.dtype for parameter in module.parameters()}.intersection(HALF) - before:
            self.fact(Seen.HALVED)
        return result

    def conclude(self) -> None:
        if self._scheduler_steps:
            self.fact(Seen.SCHEDULER_STEPS, self._scheduler_steps)
