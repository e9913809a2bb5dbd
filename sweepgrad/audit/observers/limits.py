"""Notice the scripts that the recorder cannot follow, so that they get `inconclusive` and not a guess."""

import functools
import multiprocessing.process
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from sweepgrad.recorder.patching import wrap

Call = Callable[..., Any]
COMPILED = (
    "The script uses torch.compile, and the recorder cannot see into a compiled graph. Set TORCHDYNAMO_DISABLE=1 to "
    "audit the same loop uncompiled."
)
SPAWNS = (
    "The script trains in another program or process that it starts, which runs outside the recorder. Audit that "
    "program, or start the ranks with torch.multiprocessing.spawn."
)
SHARDED = (
    "The script shards its parameters (FSDP or tensor parallelism), so no rank holds a whole gradient. Audit the same "
    "loop with DDP in its place."
)
UNEVEN_INPUTS = (
    "A rank ran out of examples under join(), so the others made updates that one process has no match for. Audit the "
    "same loop with shares of one length, as a DistributedSampler gives."
)
SEVERAL_OPTIMIZERS = (
    "The script steps more than one optimizer, so one update cannot be told from the next. Audit it with one, using "
    "parameter groups."
)


class Limits:
    def __init__(self, give_up: Callable[[str], NoReturn], note: Callable[[str], None]) -> None:
        """`give_up` stops the script; `note` lets it go on, for the sake of the other ranks."""
        self.give_up, self.note = give_up, note
        self.started_python = self.joined_early = False
        self._optimizer: int | None = None
        if os.environ.get("TORCHDYNAMO_DISABLE") != "1" and os.environ.get("TORCH_COMPILE_DISABLE") != "1":
            wrap(torch, "compile", self._compile)
        wrap(multiprocessing.process.BaseProcess, "start", self._start)
        wrap(subprocess.Popen, "__init__", self._popen)
        wrap(torch.nn.parallel.DistributedDataParallel, "join_hook", self._join_hook)

    def _join_hook(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        hook = original(*args, **kwargs)
        wrap(hook, "main_hook", self._shadow)
        return hook

    def _shadow(self, original: Call) -> None:
        self.joined_early = True
        self.note(UNEVEN_INPUTS)
        original()

    def _compile(self, original: Call, model: Any = None, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("disable"):
            return original(model, *args, **kwargs)
        if model is None:
            return lambda model: self._compile(original, model, *args, **kwargs)
        if isinstance(model, torch.nn.Module):
            self.give_up(COMPILED)
        # Libraries compile functions on import that the script never calls.
        return functools.wraps(model)(lambda *_, **__: self.give_up(COMPILED))

    def _start(self, original: Call, process: Any) -> Any:
        self.started_python |= not process.daemon  # A DataLoader's or a pool's workers are daemons.
        return original(process)

    def _popen(self, original: Call, process: Any, args: Any, *rest: Any, **kwargs: Any) -> Any:
        self.started_python |= any(word in str(args) for word in (sys.executable, "torchrun", ".py"))
        return original(process, args, *rest, **kwargs)

    def check_parameters(self, parameters: Sequence[Tensor]) -> None:
        if any(
            hasattr(p, "device_mesh") or hasattr(p, "_fsdp_flattened") or hasattr(p, "_is_flat_param")
            for p in parameters
        ):
            self.give_up(SHARDED)

    def check_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        if self._optimizer not in (None, id(optimizer)):
            self.give_up(SEVERAL_OPTIMIZERS)
        self._optimizer = id(optimizer)
