"""The tracer's part: lead launchers and Pythons to their stand-in, and keep `kill` from the user's other jobs."""

import os
import struct
import sys
from functools import partial
from pathlib import Path

import psutil

from sweepgrad.sandbox.files.calls import FIRST, asked_for
from sweepgrad.sandbox.files.view import View
from sweepgrad.sandbox.kernel.call import Call, Handler
from sweepgrad.sandbox.shell import programs
from sweepgrad.sandbox.shell.telling import AS_IT_IS

STAND_IN = [sys.executable, "-I", str(Path(__file__).with_name("stand_in.py"))]


def handlers(missing: Path, usual: dict[str, Handler], view: View) -> dict[str, Handler]:
    """`missing` is the folder of the programs that this machine lacks."""
    return usual | {"execve": partial(_execute, missing, usual["execve"], view), "kill": _kill}


def _execute(missing: Path, usual: Handler, view: View, call: Call) -> None:
    if call.path(0).startswith(AS_IT_IS):
        return usual(call)
    path = os.path.normpath(view.name_of(asked_for(call, FIRST)))
    on_disk = view.find(path, True, call.thread).on_disk
    is_known = os.path.basename(path) in programs.ALWAYS or Path(path).parent == missing
    if not (os.path.isfile(on_disk) and os.access(on_disk, os.X_OK) and (is_known or programs.is_python(on_disk))):
        return usual(call)
    pointers = [*map(call.lend_path, [*STAND_IN, path]), *call.pointers(1)[1:], 0]
    call.arguments[1] = call.lend(struct.pack(f"{len(pointers)}Q", *pointers))
    call.arguments[0] = pointers[0]


def _kill(call: Call) -> None:
    """A signal to any other process is not sent, and seems to have been."""
    own = {child.pid for child in psutil.Process().children(recursive=True)}
    if call.integer(1) and call.integer(0) not in own:
        call.answer(0)
