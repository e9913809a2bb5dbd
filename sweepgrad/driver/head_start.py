"""Start an audit's local job before its command line has been read, which takes a third as long as importing torch."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator

THREADS = 1  # for each rank, unless the command line sets another number


class Standby:
    """To the driver it is like one of submitit's local jobs."""

    def __init__(self) -> None:
        self.environment = dict(os.environ)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # Ctrl-C is for the driver.
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "sweepgrad.jobs.standby", str(THREADS)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # If it cannot start, submitit's job will say why.
                env=self.environment | {"OMP_NUM_THREADS": str(THREADS)},
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self.job_id = str(self.process.pid)

    def run(self, folder: str, name: str) -> None:
        assert self.process.stdin is not None
        with contextlib.suppress(BrokenPipeError), self.process.stdin:
            self.process.stdin.write(json.dumps([folder, name]).encode() + b"\n")

    def done(self) -> bool:
        return self.process.poll() is not None


_waiting: Standby | None = None


@contextlib.contextmanager
def standing_by() -> Iterator[None]:
    global _waiting
    _waiting = Standby()
    try:
        yield
    finally:
        dismiss()


def take(threads: int, variables: dict[str, str]) -> Standby | None:
    """None unless one waits that has imported torch as this job would."""
    global _waiting
    if _waiting and not (_waiting.done() or variables) and (threads, os.environ) == (THREADS, _waiting.environment):
        taken, _waiting = _waiting, None
        return taken
    dismiss()
    return None


def dismiss() -> None:
    global _waiting
    if _waiting:
        _waiting.process.kill()
        _waiting.process.communicate()
    _waiting = None
