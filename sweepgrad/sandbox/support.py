"""Which protection this machine has, found by trying it."""

import errno
import functools
import os
import platform
import subprocess
import sys
from pathlib import Path

from sweepgrad.errors import BadInput
from sweepgrad.sandbox.kernel import landlock, processors, tracer

YAMA = Path("/proc/sys/kernel/yama/ptrace_scope")
WITHOUT = (
    "Use another machine, or go without protection: in a copy of your folder, set files=in_place and network=open "
    "(in an audit, --set files=in_place --set network=open). Every run of the script then writes and sends "
    "what it likes."
)
NO_SUCH_FOLDER = "/sweepgrad-tries-its-tracer"


def refusal(why: str) -> str:
    return f"The script was not started, since sweepgrad cannot keep it from your files: {why}. {WITHOUT}"


def require_protection() -> None:
    if why := why_unprotected():
        raise BadInput(refusal(why))


@functools.cache
def why_unprotected() -> str | None:
    """None if a script's system calls can be followed here."""
    if platform.machine() not in processors.KNOWN:
        return f"it knows the system calls of {' and '.join(processors.KNOWN)}, and not of {platform.machine()}"
    if subprocess.run([sys.executable, "-P", "-m", __name__], capture_output=True, check=False).returncode == 0:
        return None
    if YAMA.exists() and (scope := int(YAMA.read_text())) > 1:
        return f"kernel.yama.ptrace_scope is {scope}, and a process may trace its children only at 0 or 1"
    return "ptrace or seccomp does not work here, as under a debugger, an emulator or a container that forbids them"


def _try_the_tracer() -> int:
    """Returns an exit status. It has a call led to another path, and one answered."""

    def lead_to_the_root(call: tracer.Call) -> None:
        if call.path(0) == NO_SUCH_FOLDER:
            call.arguments[0] = call.lend_path("/")
        else:
            call.answer(-errno.EXDEV)

    try:
        tracer.fork_traced({"chdir": lead_to_the_root})
        os.chdir(NO_SUCH_FOLDER)
        os.chdir("/")
    except OSError as error:
        return int(error.errno != errno.EXDEV)
    return 1


def survey() -> dict[str, str | int | None]:
    """For `sweepgrad doctor`."""
    return {"unprotected": why_unprotected(), "landlock": landlock.version()}


if __name__ == "__main__":
    os._exit(_try_the_tracer())
