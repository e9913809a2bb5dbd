"""Scripts that start their own ranks. Each of sweepgrad's ranks runs the parent's code, and then its own child's."""

import functools
import inspect
import multiprocessing
import multiprocessing.process
import sys
import types
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.distributed.launcher import api

from sweepgrad.audit.inheritance import OF_THE_PROCESS, Inheritance
from sweepgrad.audit.rendezvous import Rendezvous
from sweepgrad.ledger import Seen
from sweepgrad.measure.patching import is_the_users, wrap
from sweepgrad.runtime import generators

Call = Callable[..., Any]
JOINS_A_GROUP = {"init_process_group", "init_device_mesh", "Accelerator", "PartialState"}


class Ended:
    """What start_processes returns."""

    def join(self, *args: Any, **kwargs: Any) -> bool:
        return True


class Spawning:
    def __init__(
        self,
        rendezvous: Rendezvous,
        inheritance: Inheritance,
        fact: Callable[..., None],
        trained: Callable[[], bool],
        parent_goes_on: bool = False,
    ) -> None:
        self.parent_goes_on = parent_goes_on
        self.rendezvous, self.rank_info, self.fact, self.trained = rendezvous, rendezvous.rank_info, fact, trained
        self.inheritance = inheritance
        self._in_child = False
        self._started: list[Any] = []  # the Processes of a loop, until there is one for each rank
        for owner in (torch.multiprocessing, sys.modules["torch.multiprocessing.spawn"]):
            wrap(owner, "start_processes", self._start_processes)
        wrap(multiprocessing.process.BaseProcess, "start", self._start)
        wrap(api, "launch_agent", self._launch_agent)

    def _may_start_ranks(self) -> bool:
        return not (self._in_child or dist.is_initialized())

    def _start_processes(
        self,
        original: Call,
        fn: Call,
        args: tuple[Any, ...] = (),
        nprocs: int = 1,
        join: bool = True,
        daemon: bool = False,
        start_method: str = "spawn",
        **kwargs: Any,
    ) -> Ended | None:
        if not self._may_start_ranks():
            return original(fn, args, nprocs, join, daemon, start_method, **kwargs)
        index = self._own_index(nprocs)
        fn, args = self._become_child((fn, args), index, start_method)
        self._run(lambda: fn(index, *args))
        return None if join else Ended()

    def _launch_agent(self, original: Call, config: Any, entrypoint: Any, args: list[Any], **kwargs: Any) -> Any:
        """Behind elastic_launch, and so Accelerate's notebook_launcher."""
        if not callable(entrypoint):
            self.rendezvous.give_up("The script launches another program as its ranks. Audit that program.")
        index = self._own_index(config.nproc_per_node)
        entrypoint, args = self._become_child((entrypoint, args), index, config.start_method)
        self.inheritance.restore_launch_environment()
        return {self.rank_info.rank: self._run(lambda: entrypoint(*args))}

    def _start(self, original: Call, process: Any) -> Any:
        """A Process is a rank if the script itself starts it, and its code joins a process group."""
        if not self._may_start_ranks() or not is_the_users(sys._getframe(2).f_code.co_filename):
            return original(process)
        if not JOINS_A_GROUP & _names_reached_from(process._target, type(process), *process._args):
            return original(process)
        self._started.append(process)
        process.join = process.is_alive = lambda *_, **__: self._started and self._refuse(len(self._started))
        if len(self._started) < self.rank_info.local_size:
            return None
        started, self._started = self._started, []
        index = self._own_index(len(started))
        own = [(type(p), {k: v for k, v in vars(p).items() if k not in OF_THE_PROCESS}) for p in started]
        method = type(process)._start_method or multiprocessing.get_start_method()
        kind, attributes = self._become_child(own, index, method)[index]
        child = kind.__new__(kind)
        vars(child).update(vars(started[index]) | attributes)
        self._run(child.run)

    def _own_index(self, processes: int) -> int:
        if processes not in (self.rank_info.local_size, self.rank_info.world_size):
            self._refuse(processes)
        self.fact(Seen.SPAWNS, processes)
        return self.rank_info.local_rank if processes == self.rank_info.local_size else self.rank_info.rank

    def _refuse(self, processes: int) -> NoReturn:
        self.fact(Seen.SPAWNS, processes)
        self.rendezvous.give_up(
            f"The script starts {processes} of its own ranks, in a run with {self.rank_info.world_size}. "
            "Let it take the number from torch.cuda.device_count(), or pass it as {world_size}."
        )

    def _become_child(self, arguments: Any, index: int, start_method: str) -> Any:
        self._in_child = True
        return self.inheritance.receive(arguments, self.rank_info.rank - index, forked=start_method == "fork")

    def _run(self, child: Callable[[], Any]) -> Any:
        """Once a child has trained, an audit ends. In a plain run, rank 0 waits for the others and is the parent."""
        result = child()
        if self.trained():
            if self.rank_info.rank or not self.parent_goes_on:
                raise SystemExit(0)
            self.rendezvous.wait_until(lambda: len(self.rendezvous.round.read("done")) == self.rank_info.world_size - 1)
        self._in_child = False
        if dist.is_initialized():
            dist.destroy_process_group()
        return result


def _names_reached_from(*roots: Any) -> set[str]:
    """The global names and attributes in the user's code that these functions and classes can lead to."""
    names: set[str] = set()
    todo, seen = list(roots), {}
    while todo:
        thing = todo.pop()
        if id(thing) in seen:
            continue
        seen[id(thing)] = thing
        if isinstance(thing, functools.partial | types.MethodType | staticmethod | classmethod):
            todo.append(thing.func if isinstance(thing, functools.partial) else thing.__func__)
            todo.append(type(getattr(thing, "__self__", None)))
        elif isinstance(thing, type):
            todo += [*vars(thing).values(), *thing.__bases__]
        elif isinstance(thing, types.FunctionType):
            todo.append(getattr(thing, "__wrapped__", None))
            if is_the_users(thing.__code__.co_filename):
                own = generators.names_in(thing.__code__)
                found = [*map(thing.__globals__.get, own), *inspect.getclosurevars(thing).nonlocals.values()]
                modules = [vars(value) for value in found if isinstance(value, types.ModuleType)]
                todo += found + [module.get(name) for module in modules for name in own]
                names.update(own)
    return names
