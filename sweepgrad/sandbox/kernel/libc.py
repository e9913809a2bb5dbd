"""System calls that Python has no function for."""

import ctypes
import os

_libc = ctypes.CDLL(None, use_errno=True)
_libc.syscall.restype = _libc.ptrace.restype = ctypes.c_long
_libc.ptrace.argtypes = [ctypes.c_long] * 4
PR_SET_NO_NEW_PRIVS = 38
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
MOST_KEPT = 2**30  # bytes at the top of the heap

ptrace = _libc.ptrace  # It returns -1 and does not raise, since a traced process may be killed at any moment.


def syscall(number: int, *arguments: int | bytes | None) -> int:
    passed = (ctypes.c_long(argument) if isinstance(argument, int) else argument for argument in arguments)
    return checked(_libc.syscall(ctypes.c_long(number), *passed))


def checked(result: int) -> int:
    if result < 0:
        raise failure(ctypes.get_errno())
    return result


def failure(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def prctl(option: int, value: int) -> int:
    return int(_libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))))


def keep_freed_memory() -> None:
    """glibc gives each large tensor's pages back at once, and the kernel then clears new ones for the next."""
    if mallopt := getattr(_libc, "mallopt", None):
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, MOST_KEPT)


def give_up_privileges() -> None:
    """seccomp and Landlock both demand it. From here on, sudo does not work."""
    checked(prctl(PR_SET_NO_NEW_PRIVS, 1))
