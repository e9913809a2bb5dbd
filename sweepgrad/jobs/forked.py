"""Ranks forked from a process that has already imported torch, which saves each of them seconds."""

import contextlib
import gc
import importlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Collection, Sequence

import psutil

from sweepgrad.folder.files import write_json
from sweepgrad.folder.round import Round
from sweepgrad.sandbox.kernel import libc

PR_SET_CHILD_SUBREAPER = 36
NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"
# How long an idle thread of a script's twin waits before it sleeps. With OpenMP's own 300,000, two threads are far
# slower than one as soon as another program wants a core.
SPINS = "3000"


def import_torch(threads: int, script: bool) -> None:
    """Nothing here may start a thread pool or touch CUDA: neither survives a fork."""
    if (entry := "sweepgrad.audit.launch" if script else "sweepgrad.training.job") in sys.modules:
        return
    os.environ["OMP_NUM_THREADS"] = str(threads)
    # Imports ask whether there is a GPU. NVML answers without starting CUDA, but says yes where CUDA could not start.
    while_importing = {NVML_CHECK: "1"} | ({"GOMP_SPINCOUNT": SPINS} if script and threads == 1 else {})
    ours = while_importing.keys() - os.environ.keys()
    os.environ.update({name: while_importing[name] for name in ours})
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    if script:  # Large tensors get huge pages, which the kernel clears three times as fast.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    gc.disable()
    import torch._dynamo  # noqa: F401  The first optimizer would import it, in every rank.

    importlib.import_module(entry)
    for name in ours:
        del os.environ[name]
    gc.freeze()
    gc.enable()


class Forked:
    """Whatever a rank starts ends with it: its process group at once, and then those that have left the group."""

    def __init__(self, round: Round, ranks: Sequence[int], main: Callable[[int], int]) -> None:
        self.round = round
        self.pids: dict[int, int] = {}
        self.codes: dict[int, int] = {}
        self._not_the_ranks = children()
        adopt_orphans()
        lifeline, self._holder = os.pipe()
        sys.stdout.flush()
        sys.stderr.flush()
        for rank in ranks:
            if pid := os.fork():
                self.pids[rank] = pid
                with contextlib.suppress(OSError):
                    os.setpgid(pid, pid)
                continue
            code = 1
            try:
                os.setpgid(0, 0)
                os.close(self._holder)
                adopt_orphans()
                threading.Thread(target=_die_with_parent, args=(lifeline,), daemon=True).start()
                code = main(rank)
            finally:
                os._exit(code)
        os.close(lifeline)

    def poll(self) -> int | None:
        """None while all is well and some still run, 0 when all have ended well, else the first bad status."""
        for rank, pid in self.pids.items():
            # WNOWAIT leaves a zombie, so that its id cannot be another process's by the time it is signalled.
            ended = rank not in self.codes and os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            if ended:
                self.codes[rank] = ended.si_status * (1 if ended.si_code == os.CLD_EXITED else -1)
                if self.codes[rank] and not self.round.file("failure", rank).exists():
                    write_json(self.round.file("death", rank), {"time": time.time(), "code": self.codes[rank]}, False)
        return next((code for code in self.codes.values() if code), 0 if len(self.codes) == len(self.pids) else None)

    def wait(self, seconds: float) -> None:
        """Returns early when a child ends or this process is told to."""
        wanted = {signal.SIGCHLD, signal.SIGTERM}
        known, mask = len(self.codes), signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
        try:
            self.poll()  # for one that ended before the signal was blocked
            came = len(self.codes) == known and signal.sigtimedwait(wanted, seconds)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if came and came.si_signo == signal.SIGTERM:
            signal.raise_signal(signal.SIGTERM)  # Waiting for it took it from its handler.

    def signal(self, number: int) -> None:
        for pid in self.pids.values():
            os.kill(pid, number)

    def stop(self) -> None:
        for pid in self.pids.values():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(pid, signal.SIGKILL)
        for pid in self.pids.values():
            os.waitpid(pid, 0)
        end_children(self._not_the_ranks)
        os.close(self._holder)
        self.pids = {}


def adopt_orphans() -> None:
    """A descendant whose parent has ended becomes this process's child, and not init's, whatever its session."""
    libc.prctl(PR_SET_CHILD_SUBREAPER, 1)


def children() -> set[int]:
    return {child.pid for child in psutil.Process().children()}


def end_children(spared: Collection[int] = ()) -> None:
    """One generation after another, as each is adopted. A child keeps its id until it has been waited for."""
    seen = set(spared)
    while generation := children() - seen:
        seen |= generation
        for pid in generation:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)


def _die_with_parent(lifeline: int) -> None:
    os.read(lifeline, 1)  # Returns when the parent's end closes, however the parent died.
    try:
        end_children()
    finally:
        os.killpg(0, signal.SIGKILL)
