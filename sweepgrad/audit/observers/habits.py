"""Note which of torch's tools a script uses, and where. A fix then points at the line, and does not advise what the
script already does.
"""

import traceback
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.utils.data import DistributedSampler

from sweepgrad.ledger import Seen
from sweepgrad.measure.patching import wrap
from sweepgrad.measure.recorder import Recorder
from sweepgrad.runtime.batches import tensors_within
from sweepgrad.runtime.randomness import HALF
from sweepgrad.runtime.shards import local

Call = Callable[..., Any]
LIGHTNING = ("lightning", "lightning_fabric", "pytorch_lightning")
FIRST_STATES = 8  # parameters whose state is looked at


class Habits:
    def __init__(self, recorder: Recorder, fact: Callable[..., None]) -> None:
        self.recorder, self.fact = recorder, fact
        self._scheduler_steps: Counter[int] = Counter()  # of each, after the first update
        self._has_stepped = False
        wrap(DistributedSampler, "__init__", partial(self._noting, Seen.USES, "DistributedSampler"))
        wrap(DistributedSampler, "set_epoch", partial(self._noting, Seen.USES, "set_epoch"))
        wrap(torch.nn.parallel.DistributedDataParallel, "__init__", partial(self._noting, Seen.USES, "DDP"))
        wrap(torch.distributed, "init_process_group", self._join)
        wrap(LRScheduler, "__init__", partial(self._noting, Seen.SCHEDULER, True))
        wrap(LRScheduler, "step", partial(self._scheduler_step, Seen.SCHEDULER_STEP))
        wrap(ReduceLROnPlateau, "step", partial(self._scheduler_step, Seen.SCHEDULE_FOLLOWS_A_METRIC))
        wrap(torch.optim.Optimizer, "load_state_dict", self._load_optimizer)
        wrap(torch.autocast, "__enter__", self._autocast)
        for name in ("to", "half", "bfloat16"):
            wrap(torch.nn.Module, name, self._cast)

    def _noting(self, name: Seen, value: Any, original: Call, *args: Any, **kwargs: Any) -> Any:
        self.fact(name, value)
        return original(*args, **kwargs)

    def _join(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
        if any(module.partition(".")[0] in LIGHTNING for module in callers):
            self.fact(Seen.USES, "Lightning")
        return original(*args, **kwargs)

    def _scheduler_step(self, name: Seen, original: Call, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        if self.recorder.tracks:  # A scheduler also steps once when it is built.
            if not self._has_stepped and self.recorder.step <= 1 < getattr(scheduler, "last_epoch", 0):
                self.fact(Seen.RESUMED, "scheduler")
            self._has_stepped = True
            self.fact(name)
            self._scheduler_steps[id(scheduler)] += self.recorder.step == 1
        return original(scheduler, *args, **kwargs)

    def _load_optimizer(self, original: Call, optimizer: Any, state_dict: dict[str, Any]) -> Any:
        """Frameworks also load an empty state, to move it to the device."""
        held = (local(tensor) for tensor in tensors_within(list(state_dict.get("state", {}).values())[:FIRST_STATES]))
        if self.recorder.step == 0 and any(tensor.dim() and tensor.any() for tensor in held):
            self.fact(Seen.RESUMED, "optimizer")
        return original(optimizer, state_dict)

    def look_at_the_callers(self) -> None:
        """The Hugging Face Trainer leaves the division by the micro-batches to a loss that it takes to do that."""
        callers = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "training_step")
        if any(getattr(frame.f_locals.get("self"), "model_accepts_loss_kwargs", False) is True for frame in callers):
            self.fact(Seen.USES, "model_accepts_loss_kwargs")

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
        if steps := max(self._scheduler_steps.values(), default=0):
            self.fact(Seen.SCHEDULER_STEPS, steps)
