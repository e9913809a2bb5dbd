"""Let a Python that a shell script starts run, unless it turns out to train. It is then told as a launch, and ends."""

import importlib
import json
import os
from types import ModuleType
from typing import Any, NoReturn

from sweepgrad.measure.importing import when_imported
from sweepgrad.measure.patching import wrap
from sweepgrad.sandbox.shell import telling

LARGE_MODEL = 100_000_000  # parameters. It is not waited for whether a program trains one that is larger.


def install() -> None:
    if telling.PYTHON not in os.environ:
        return
    words, path = json.loads(os.environ.pop(telling.PYTHON))
    del os.environ["PYTHONPATH"]
    if path is not None:
        os.environ["PYTHONPATH"] = path
    when_imported("torch", Trial(words).watch)


class Trial:
    def __init__(self, words: list[str]) -> None:
        self.words, self.variables, self.folder = words, dict(os.environ), os.getcwd()
        self._parameters = 0

    def watch(self, torch: ModuleType) -> None:
        from sweepgrad.sandbox import standin

        standin.install(telling.gpus(), 0, lambda *_: None)
        spawn = importlib.import_module("torch.multiprocessing.spawn")
        wrap(torch.optim.Optimizer, "__init__", self._trains)
        wrap(torch.autograd, "backward", self._trains)
        wrap(torch.distributed, "init_process_group", self._trains)
        wrap(torch.distributed.distributed_c10d, "_new_process_group_helper", self._trains)
        for owner in (torch.multiprocessing, spawn):
            wrap(owner, "start_processes", self._trains)
        wrap(importlib.import_module("torch.distributed.launcher.api"), "launch_agent", self._launches)
        torch.nn.modules.module.register_module_parameter_registration_hook(self._count)

    def _trains(self, *_: Any, **__: Any) -> NoReturn:
        os.environ[telling.FOLDER] = self.variables[telling.FOLDER]
        telling.tell(telling.TRAINS, self.words, self.variables, self.folder)
        os._exit(0)

    def _launches(self, original: Any, config: Any, entrypoint: Any, args: list[Any], **_: Any) -> NoReturn:
        """torchrun's own code, called as a function."""
        if callable(entrypoint):
            self._trains()
        ranks = ["--nnodes", str(config.max_nodes), "--nproc_per_node", str(config.nproc_per_node)]
        telling.tell(telling.LAUNCHES, ["torchrun", *ranks, *(args[1:] if args[:1] == ["-u"] else args)])
        os._exit(0)

    def _count(self, module: Any, name: str, parameter: Any) -> None:
        self._parameters += parameter.data.numel()
        if self._parameters > LARGE_MODEL:
            self._trains()
