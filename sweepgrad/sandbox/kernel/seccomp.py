"""The filter by which the kernel picks the system calls that stop at the tracer. All others run at full speed."""

import ctypes
import errno
import os
import struct
from collections.abc import Iterable

from sweepgrad.sandbox.kernel import libc
from sweepgrad.sandbox.kernel.processors import LAST_KNOWN, THIS

Step = tuple[int, int, int, int]  # what to do, how many steps to skip if true, and if false, and the operand
LOAD, IF_EQUAL, IF_ABOVE, IF_ANY_BIT, RETURN = 0x20, 0x15, 0x25, 0x45, 0x06
NUMBER, ARCH, ARGUMENTS = 0, 4, 16  # places in struct seccomp_data
ALLOW, TRACE, FAIL = 0x7FFF0000, 0x7FF00000, 0x00050000
SET_MODE_FILTER, KEEP_SPECULATION = 1, 4  # Without that flag, kernels before 5.16 slow all arithmetic down.
AT_EMPTY_PATH = 0x1000
# With an absolute path, the kernel ignores a call's folder descriptor. This one lets a mere read past.
PASS = 0x7EEDFACE

# These would get past the tracer. A program takes them for missing in an old kernel, and uses the ordinary calls.
MISSING = ("io_uring_setup", "openat2", "open_by_handle_at", "open_tree", "move_mount", "fsopen", "fspick")
FORBIDDEN = ("mount", "umount2", "mount_setattr", "pivot_root", "chroot", "setns", "swapon", "acct")
CHATTR = (0x40086602, 0x401C5820)  # the ioctls that change a file which is open only for reading


def install(traced: Iterable[str]) -> None:
    """For good, in this thread and all that it starts. With no tracer, a traced call fails."""
    steps = [(LOAD, 0, 0, ARCH), (IF_EQUAL, 1, 0, THIS.audit_arch), _end(FAIL | errno.ENOSYS)]
    steps += [(LOAD, 0, 0, NUMBER), (IF_ABOVE, 0, 1, LAST_KNOWN), _end(FAIL | errno.ENOSYS)]
    rules = {name: _tracing(name) for name in traced}
    rules |= {name: [_end(FAIL | errno.ENOSYS)] for name in MISSING}
    rules |= {name: [_end(FAIL | errno.EPERM)] for name in FORBIDDEN}
    rules["ioctl"] = [
        _argument(1),
        (IF_EQUAL, 2, 0, CHATTR[0]),
        (IF_EQUAL, 1, 0, CHATTR[1]),
        _end(ALLOW),
        _end(FAIL | errno.EOPNOTSUPP),
    ]
    for name, rule in rules.items():
        if name in THIS.numbers:
            steps += [(IF_EQUAL, 0, len(rule), THIS.numbers[name]), *rule]
    steps.append(_end(ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    libc.give_up_privileges()
    libc.syscall(THIS.numbers["seccomp"], SET_MODE_FILTER, KEEP_SPECULATION, program)


def _tracing(name: str) -> list[Step]:
    marked = [_argument(0), (IF_EQUAL, 0, 1, PASS), _end(ALLOW), _end(TRACE)]
    if name in ("newfstatat", "statx"):  # With this flag it is fstat, which names no file.
        return [_argument(3 if name == "newfstatat" else 2), (IF_ANY_BIT, 0, 1, AT_EMPTY_PATH), _end(ALLOW), *marked]
    if name == "openat":
        writing = os.O_WRONLY | os.O_RDWR | os.O_TRUNC | os.O_CREAT
        return [_argument(2), (IF_ANY_BIT, 0, 1, writing), _end(TRACE), *marked]
    if name in ("faccessat", "faccessat2"):
        return marked
    if name == "sendto":  # With no address it is send, which carries all of a connection's traffic.
        return [_argument(5), (IF_EQUAL, 0, 1, 0), _end(ALLOW), _end(TRACE)]
    return [_end(TRACE)]


def _argument(place: int) -> Step:
    """Loads its lower half."""
    return LOAD, 0, 0, ARGUMENTS + 8 * place


def _end(answer: int) -> Step:
    return RETURN, 0, 0, answer
