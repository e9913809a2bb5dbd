"""What a child gets from the script that starts it.

Each rank has run the parent's code by itself, and may have drawn another seed or split. One of them counts as the
parent, and the others are given what it has.
"""

import gc
import io
import multiprocessing.spawn
import os
import pickle
import random
import runpy
import sys
import types
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sweepgrad.audit.rendezvous import Rendezvous
from sweepgrad.runtime import randomness

OF_THE_PROCESS = (
    "_config",
    "_identity",
    "_name",
    "_parent_pid",
    "_parent_name",
    "_popen",
    "_closed",
    "join",
    "is_alive",
)
OF_THE_LAUNCH = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
CODE = (types.FunctionType, type, types.ModuleType)
SHARES_MEMORY = (
    "The script's own processes share their weights in memory or talk through multiprocessing, which sweepgrad's "
    "ranks cannot. Let them use torch.distributed alone."
)


class Inheritance:
    def __init__(self, rendezvous: Rendezvous, own_files: list[Path], in_a_replay: bool) -> None:
        self.rendezvous, self.own_files = rendezvous, own_files
        self.in_a_replay = in_a_replay
        self._environment = dict(os.environ)
        self._kept: list[Any] = []  # what cannot be pickled. Each rank keeps its own, and finds it by its place here.
        self._handovers = 0

    def receive(self, arguments: Any, parent: int, forked: bool) -> Any:
        """The `parent` rank's arguments. This process is left as that rank's child would start."""
        main = vars(sys.modules["__main__"])
        inherited = {"arguments": arguments}
        if forked:  # A forked child has all of its parent's memory.
            inherited["variables"] = {name: value for name, value in main.items() if self._is_data(name, value)}
            inherited["generators"] = (torch.get_rng_state(), np.random.get_state())
        inherited["environment"] = {k: v for k, v in os.environ.items() if self._environment.get(k) != v}
        if forked and self.rendezvous.rank_info.world_size == 1:
            return arguments
        pickled = self._from_the_parent(self._pickle(inherited), parent)
        parents_optimizers = _optimizers()
        if not forked:
            self._start_afresh()
        before = _optimizers()
        inherited = _Unpickler(pickled, self._kept).load()
        os.environ.update(inherited["environment"])
        if forked:
            main.update(inherited["variables"])
            torch.set_rng_state(inherited["generators"][0])
            np.random.set_state(inherited["generators"][1])
        for optimizer in _optimizers() - before:
            _announce(optimizer)
        for optimizer in parents_optimizers:  # They are never stepped, so the recorder must not follow their weights.
            optimizer.param_groups = []
        for thing in self._kept:
            self._cut_off(thing)
        return inherited["arguments"]

    def restore_launch_environment(self) -> None:
        os.environ.update({name: self._environment[name] for name in OF_THE_LAUNCH})

    def _is_data(self, name: str, value: Any) -> bool:
        if name.startswith("__") or isinstance(value, CODE):
            return False
        try:
            self._pickle(value)
        except Exception:  # An open file, say. The rank keeps its own.
            return False
        return True

    def _pickle(self, thing: Any) -> bytes:
        kept: list[Any] = []
        give_up = self.rendezvous.give_up

        class Pickler(pickle.Pickler):
            def persistent_id(self, part: Any) -> int | None:
                if type(part) is torch.nn.Parameter and part.is_cpu and part.is_shared():
                    give_up(SHARES_MEMORY)
                nameless = issubclass(type(part), CODE) and "<" in getattr(part, "__qualname__", "<")
                if nameless or _is_a_channel(part):
                    kept.append(part)
                    return len(kept) - 1
                return None

        Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(thing)
        self._kept = kept
        return file.getvalue()

    def _from_the_parent(self, own: bytes, parent: int) -> bytes:
        self._handovers += 1
        file = self.rendezvous.round.file(f"arguments{self._handovers}", parent)
        if self.rendezvous.rank_info.rank == parent:
            file.write_bytes(own)
            self.rendezvous.store.set(file.name, "")
            return own
        self.rendezvous.wait_until(
            lambda: self.rendezvous.store.check([file.name]) and file.name in os.listdir(file.parent)
        )
        return file.read_bytes()

    def _start_afresh(self) -> None:
        """As multiprocessing's spawn does: the user's modules are imported anew, and the script under another name."""
        main = sys.modules["__main__"]
        folders = (Path.cwd().resolve(), Path(str(main.__file__)).resolve().parent)
        own = {file for file in self.own_files if any(file.is_relative_to(folder) for folder in folders)}
        names = {file.name for file in own}
        for name, module in list(sys.modules.items()):
            file = Path(str(getattr(module, "__dict__", {}).get("__file__")))
            if module is not main and file.name in names and file.resolve() in own:
                del sys.modules[name]
        torch.set_default_dtype(torch.float32)
        torch.set_grad_enabled(True)
        if self.in_a_replay:
            randomness.seed_all(0)
            torch.cuda.manual_seed_all(0)
        else:
            torch.seed()
            np.random.seed()
            random.seed()
        if main.__spec__:
            variables = runpy.run_module(main.__spec__.name, run_name="__mp_main__", alter_sys=True)
        else:
            variables = runpy.run_path(str(main.__file__), run_name="__mp_main__")
        multiprocessing.spawn.old_main_modules.append(main)
        sys.modules["__main__"] = sys.modules["__mp_main__"] = types.ModuleType("__mp_main__")
        vars(sys.modules["__main__"]).update(variables)

    def _cut_off(self, thing: Any) -> None:
        """Nobody is at the other end of a queue or a pipe: what is sent is dropped, and to wait would hang."""
        if not _is_a_channel(thing):
            return
        for name in ("put", "put_nowait", "send", "get", "recv", "wait"):
            if hasattr(thing, name) and not hasattr(thing, "keys"):
                setattr(thing, name, self._refuse if name in ("get", "recv", "wait") else lambda *_, **__: None)

    def _refuse(self, *args: Any, **kwargs: Any) -> None:
        self.rendezvous.give_up(SHARES_MEMORY)


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, kept: list[Any]) -> None:
        super().__init__(io.BytesIO(pickled))
        self.kept = kept

    def persistent_load(self, place: int) -> Any:
        return self.kept[place]


def _is_a_channel(thing: Any) -> bool:
    return str(type(thing).__module__).startswith(("multiprocessing.", "torch.multiprocessing."))


def _optimizers() -> set[torch.optim.Optimizer]:
    return {thing for thing in gc.get_objects() if issubclass(type(thing), torch.optim.Optimizer)}


def _announce(optimizer: torch.optim.Optimizer) -> None:
    """The recorder learns of an optimizer from its __init__, which unpickling skips."""
    state = optimizer.state
    torch.optim.Optimizer.__init__(optimizer, optimizer.param_groups, optimizer.defaults)
    optimizer.state = state
