"""Notice the scripts that the recorder cannot follow, so that they get `inconclusive` and not a guess."""

import itertools
import multiprocessing.process
import subprocess
import sys
import traceback
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

import torch

from sweepgrad.measure.importing import when_imported
from sweepgrad.measure.patching import is_the_users, wrap

Call = Callable[..., Any]
PIPELINES = "torch.distributed.pipelining.stage"
SPLITS_THE_CONTEXT = [f"torch.distributed.tensor.experimental.{name}_attention" for name in ("", "_context_parallel.")]
SPAWNS = (
    "The script trains in another program or process that it starts, which runs outside the recorder. Audit that "
    "program, or start the ranks with torch.multiprocessing.spawn."
)
OTHER_SHARDING = (
    "The script uses {}, which cannot be judged. Audit the same loop with only DDP, FSDP, ZeRO or parallelize_module."
)
PIPELINE = (
    "The script uses pipeline parallelism, so no rank runs a whole forward and backward. Audit the same loop with one "
    "stage."
)
OTHER_ENGINE = (
    "DeepSpeed steps in a way that could not be followed: its optimizer does not get the reduced gradient, unscaled "
    "and clipped, where ZeRO keeps it. Audit the same loop with Adam or SGD, and without NVMe offload or compression."
)
UNEVEN_INPUTS = (
    "A rank ran out of examples under join(), so the others made updates that one process has no match for. Audit the "
    "same loop with shares of one length, as a DistributedSampler gives."
)
MANY_OPTIMIZERS = "The script has more than {} optimizers. Audit it with fewer, using parameter groups."
STEPS_IN_A_BACKWARD = (
    "The script steps an optimizer inside the backward, so no whole gradient ever exists. Audit the same loop with the "
    "step after the backward."
)
IDLE_OPTIMIZER = (
    "The script changes its weights by hand, and also builds an optimizer that it never steps. Take that optimizer out "
    "for the audit, and clear the gradients with model.zero_grad()."
)
CUDA_GRAPH = "The script captures a CUDA graph, inside which nothing can be read. Turn that off for the audit."
SEVERAL_GRADIENTS = "L-BFGS takes several gradients for one update. Audit the loop with SGD or Adam in its place."


def never_stepped(backwards: int) -> str:
    return f"The script never stepped a torch.optim.Optimizer, in {backwards} backwards: there is no update to judge."


class Limits:
    def __init__(self, give_up: Callable[[str], NoReturn], note: Callable[[str], None]) -> None:
        """`give_up` stops the script; `note` lets it go on, for the sake of the other ranks."""
        self.give_up, self.note = give_up, note
        self.started_python = self.joined_early = False
        wrap(multiprocessing.process.BaseProcess, "start", self._start)
        wrap(subprocess.Popen, "__init__", self._popen)
        wrap(torch.nn.parallel.DistributedDataParallel, "join_hook", self._join_hook)
        wrap(torch.cuda.CUDAGraph, "__new__", lambda *_, **__: give_up(CUDA_GRAPH))
        when_imported(PIPELINES, lambda module: wrap(module._PipelineStageBase, "__init__", self._stage))
        for name in SPLITS_THE_CONTEXT:
            when_imported(name, self._watch_the_context)

    def _stage(self, original: Call, stage: Any, *args: Any, **kwargs: Any) -> None:
        original(stage, *args, **kwargs)
        if stage.num_stages > 1:
            self.give_up(PIPELINE)

    def _watch_the_context(self, module: ModuleType) -> None:
        def split(original: Call, mesh: Any, *args: Any, **kwargs: Any) -> Any:
            if mesh.size() > 1:
                self.give_up(OTHER_SHARDING.format("context parallelism"))
            return original(mesh, *args, **kwargs)

        if hasattr(module, "_context_parallel_buffers"):
            wrap(module, "_context_parallel_buffers", split)

    def _join_hook(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        hook = original(*args, **kwargs)
        wrap(hook, "main_hook", self._shadow)
        return hook

    def _shadow(self, original: Call) -> None:
        self.joined_early = True
        self.note(UNEVEN_INPUTS)
        original()

    def _start(self, original: Call, process: Any) -> Any:
        self.started_python |= not process.daemon  # A DataLoader's or a pool's workers are daemons.
        return original(process)

    def _popen(self, original: Call, process: Any, args: Any, *rest: Any, **kwargs: Any) -> Any:
        is_python = any(word in str(args) for word in (sys.executable, "torchrun", ".py"))
        self.started_python |= is_python and not _a_library_is_being_imported()
        return original(process, args, *rest, **kwargs)


def _a_library_is_being_imported() -> bool:
    """Some ask another Python about the machine."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
    return any("importlib._bootstrap" in file for file in itertools.takewhile(lambda f: not is_the_users(f), files))
