"""A lane: a fork of the supervisor that starts and watches one cell's ranks at a time.

It adopts whatever those ranks leave behind. So when it ends its children, no other cell's are among them.
"""

import contextlib
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe

from sweepgrad.jobs.signals import Interrupted
from sweepgrad.sandbox.kernel import libc

PR_SET_PDEATHSIG = 1
PAUSE_S = 0.01  # between checks on a lane that is ending
STOP_S = 10  # for a lane to end its ranks and delete their temporary files


class Lane:
    def __init__(self, work: Callable[[Connection], object]) -> None:
        """What `work` returns is the lane's last message. Until then, it may use the connection for others."""
        self.connection, own = Pipe()
        supervisor = os.getpid()
        sys.stdout.flush()
        sys.stderr.flush()
        self.pid = os.fork()
        if self.pid:
            own.close()
            return
        try:
            self.connection.close()
            libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
            if os.getppid() == supervisor:
                own.send(work(own))
        except Interrupted as interrupted:
            own.send(interrupted)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)

    def fileno(self) -> int:
        return self.connection.fileno()

    def has_news(self) -> bool:
        """A process that its ranks started may hold the connection open after the lane has died."""
        return self._has_ended() or self.connection.poll()

    def receive(self) -> object:
        """None if the lane has died."""
        with contextlib.suppress(EOFError, OSError):
            return self.connection.recv() if self.connection.poll() else None
        return None

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # `receive` will tell that it has died.
            self.connection.send(message)

    def interrupt(self) -> None:
        """Asks it to end its ranks, and waits for that."""
        os.kill(self.pid, signal.SIGTERM)
        deadline = time.monotonic() + STOP_S
        while not self._has_ended() and time.monotonic() < deadline:
            time.sleep(PAUSE_S)

    def close(self) -> None:
        os.kill(self.pid, signal.SIGKILL)
        os.waitpid(self.pid, 0)
        self.connection.close()

    def _has_ended(self) -> bool:
        """WNOWAIT leaves a zombie, so that its id cannot be another process's by the time it is signalled."""
        return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
