"""A thread that says where a rank stands while it calls no collective, and whether it can be waiting there."""

import _thread
import contextlib
import linecache
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable, Collection
from pathlib import Path
from types import FrameType

import torch.distributed as dist

from sweepgrad.folder.files import write_json
from sweepgrad.ledger.collectives import Standstill
from sweepgrad.measure.patching import LINES, is_the_users
from sweepgrad.measure.places import C10D, place_of

IDLE = 0.02  # of a core. Waiting in gloo takes less, and sending or computing takes more.
# Files whose frames are the innermost only during a collective, or a wait for one
WAITING_FILES = (
    C10D,
    "/torch/autograd/graph.py",
    "/torch/distributed/_functional_collectives.py",
    "/torch/distributed/utils.py",
    "/torch/nn/parallel/distributed.py",
)
WAITING_LINE = re.compile(r"\.(wait|item|cpu|tolist|synchronize)\(|_cuda_synchronize\(")
OF_AN_OPERATOR = ("/torch/_ops.py", "/sweepgrad/measure/collectives.py")
THREAD_POOL, PROCESS_POOL = "/concurrent/futures/thread.py", "/concurrent/futures/process.py"
DISTRIBUTED = "/torch/distributed/"
PAUSE_S = 0.02  # between checks on a thread that is about to end


def report(path: Path, callers: Collection[int], calls: Callable[[], int], flush: Callable[[], None]) -> None:
    """`callers` are the threads that have called a collective. A script does not see the new one in `threading`."""
    _thread.start_new_thread(_each_second, (path, callers, calls, flush))


def _each_second(path: Path, callers: Collection[int], calls: Callable[[], int], flush: Callable[[], None]) -> None:
    count, spot, seconds, sleep = 0, (0, 0), 0, time.sleep
    while True:
        used = time.process_time()
        sleep(1)
        before, count = count, calls()
        if count != before:
            spot, seconds = (0, 0), 0
            continue
        idle = time.process_time() - used < IDLE
        now = _spot()
        spot, seconds = now, seconds + 1 if now == spot else 0
        flush()
        with contextlib.suppress(OSError):
            write_json(path, vars(_describe(count, seconds, idle, callers)), durable=False)


def _main_frame() -> FrameType:
    return sys._current_frames()[threading.main_thread().ident or 0]


def _spot() -> tuple[int, int]:
    frame = _main_frame()
    return id(frame.f_code), frame.f_lasti


def _describe(calls: int, seconds: int, idle: bool, callers: Collection[int]) -> Standstill:
    frames = list(traceback.walk_stack(_main_frame()))
    waits = _can_wait(*frames[0]) and not threads_at_work() and not _others_may_call(callers)
    setting_up = next((frame for frame, _ in frames if frame.f_code.co_name == "_new_process_group_helper"), None)
    members = None
    if setting_up:
        everyone = range(dist.get_world_size() if dist.is_initialized() else 0)
        members = list(setting_up.f_locals.get("global_ranks_in_group") or everyone)
    lines = [[site, LINES[site]] for site in place_of(frames).sites[:1]]
    return Standstill(calls, seconds, lines, waits, idle, members)


def _can_wait(innermost: FrameType, number: int) -> bool:
    file = innermost.f_code.co_filename
    if file.endswith(WAITING_FILES + OF_AN_OPERATOR):
        return True
    return bool(WAITING_LINE.search(linecache.getline(file, number)))


def threads_at_work() -> list[list[str]]:
    """The other threads that Python would wait for before it exits, each as the files in its stack."""
    waited_for = {thread.ident for thread in threading.enumerate() if not thread.daemon}
    return [files for thread, files in _other_threads().items() if thread in waited_for]


def wait_for_distributed_threads() -> None:
    """As Python does at exit. Other ranks may need their collectives, as in an asynchronous checkpoint."""
    while any(DISTRIBUTED in file for files in threads_at_work() for file in files):
        time.sleep(PAUSE_S)


def _others_may_call(callers: Collection[int]) -> bool:
    """Another thread has called a collective before, or runs the user's code."""
    return any(thread in callers or any(map(is_the_users, files)) for thread, files in _other_threads().items())


def _other_threads() -> dict[int, list[str]]:
    """The files in each one's stack, from the innermost outwards. Those of a pool that has no work are left out."""
    stacks = {
        thread: [outer.f_code.co_filename for outer, _ in traceback.walk_stack(frame)]
        for thread, frame in sys._current_frames().items()
        if thread != threading.main_thread().ident
    }
    return {
        thread: files
        for thread, files in stacks.items()
        if not (files[0].endswith(THREAD_POOL) or any(file.endswith(PROCESS_POOL) for file in files))
    }
