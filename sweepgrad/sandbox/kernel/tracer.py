"""Split this process in two: a child that goes on, and a parent that handles the child's system calls."""

import contextlib
import errno
import gc
import os
import resource
import signal
import traceback
from collections.abc import Mapping
from typing import NoReturn

from sweepgrad.sandbox.kernel import libc, seccomp
from sweepgrad.sandbox.kernel.call import Call, Handler

CONTINUE, UNTIL_IT_RETURNS, SEIZE, LISTEN = 7, 24, 0x4206, 0x4208  # ptrace's requests
EXEC, SECCOMP, STOP = 4, 7, 128  # its events
RETURNED = signal.SIGTRAP | 0x80
# Mark returns; follow fork, vfork, clone and exec; stop where seccomp says; kill all if the tracer dies.
OPTIONS = 0x1 | 0x2 | 0x4 | 0x8 | 0x10 | 0x80 | 0x100000
ALL_THREADS = 0x40000000
PASSED_ON = (signal.SIGTERM, signal.SIGUSR1)
MOST_OPEN = 256  # threads whose memory is kept open


def fork_traced(handlers: Mapping[str, Handler]) -> None:
    """Returns only in the child. The parent ends as the child does, so whoever waits for it sees no difference.

    Raises OSError where this machine does not allow it. The tracer is the parent because many machines let a process
    trace only its descendants.
    """
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # The kernel would write it into the user's folder.
    seized, tell = os.pipe()
    if child := os.fork():
        try:
            libc.checked(libc.ptrace(SEIZE, child, 0, OPTIONS))
        except OSError:
            os.kill(child, signal.SIGKILL)
            raise
        os.write(tell, b"x")
        Tracer(child, handlers).run()
    os.close(tell)
    if not os.read(seized, 1):
        os._exit(1)
    os.close(seized)
    seccomp.install(handlers)


class Tracer:
    def __init__(self, child: int, handlers: Mapping[str, Handler]) -> None:
        self.child, self.handlers = child, handlers
        self._returning: dict[int, Call] = {}  # by thread
        self._memories: dict[int, int] = {}

    def run(self) -> NoReturn:
        try:
            gc.freeze()  # To collect what came with the fork would copy all of its memory.
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            for number in PASSED_ON:
                signal.signal(number, lambda number, _: os.kill(self.child, number))
            _end_as(self._follow())
        except BaseException:
            traceback.print_exc()
        os._exit(1)

    def _follow(self) -> int:
        """Until the child has ended. Returns its status."""
        while True:
            thread, status = os.waitpid(-1, ALL_THREADS)
            if os.WIFSTOPPED(status):
                with contextlib.suppress(ProcessLookupError):  # It has just been killed.
                    self._resume(thread, os.WSTOPSIG(status), status >> 16)
            elif thread == self.child:
                return status
            else:
                self._forget(thread)

    def _resume(self, thread: int, number: int, event: int) -> None:
        request, delivered = CONTINUE, 0
        if event == SECCOMP:
            request = self._handle(Call(thread, self._memory))
        elif number == RETURNED:
            self._returning.pop(thread).finish()
        elif event == EXEC:
            self._forget(thread)
        elif event == STOP and number != signal.SIGTRAP:  # It was told to stop, and stays so until SIGCONT.
            request = LISTEN
        elif not event:
            delivered = number
        libc.ptrace(request, thread, 0, delivered)

    def _handle(self, call: Call) -> int:
        try:
            self.handlers[call.name](call)
        except OSError as error:
            call.answer(-(error.errno or errno.EIO))
        if not call.apply():
            return CONTINUE
        self._returning[call.thread] = call
        return UNTIL_IT_RETURNS

    def _memory(self, thread: int) -> int:
        if thread not in self._memories:
            if len(self._memories) >= MOST_OPEN:
                os.close(self._memories.pop(next(iter(self._memories))))
            self._memories[thread] = os.open(f"/proc/{thread}/mem", os.O_RDWR)
        return self._memories[thread]

    def _forget(self, thread: int) -> None:
        self._returning.pop(thread, None)
        if thread in self._memories:
            os.close(self._memories.pop(thread))


def _end_as(status: int) -> NoReturn:
    if os.WIFSIGNALED(status):
        if (number := os.WTERMSIG(status)) != signal.SIGKILL:
            signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
    os._exit(os.WEXITSTATUS(status))
