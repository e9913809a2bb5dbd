"""Landlock: the kernel itself refuses any write outside a few folders, whatever the tracer does."""

import os
import struct
from collections.abc import Iterable

from sweepgrad.sandbox.kernel import libc

CREATE_RULESET, ADD_RULE, RESTRICT_SELF = 444, 445, 446
ASK_VERSION, PATH_BENEATH = 1, 1
WRITE_FILE, MAKE_OR_REMOVE, MOVE, TRUNCATE = 0x2, 0x1FF0, 0x2000, 0x4000
SCOPE_SIGNAL, SCOPES_SINCE = 0x2, 6


def version() -> int:
    """0 where the kernel has no Landlock, or a container forbids it."""
    try:
        return libc.syscall(CREATE_RULESET, None, 0, ASK_VERSION)
    except OSError:
        return 0


def restrict(folders: Iterable[str]) -> None:
    """For good, in this thread and all that it starts. Devices and /proc stay writable, and no signal gets out."""
    if not (known := version()):
        return
    changes = WRITE_FILE | MAKE_OR_REMOVE | (MOVE if known >= 2 else 0) | (TRUNCATE if known >= 3 else 0)
    handled = struct.pack("QQQ", changes, 0, SCOPE_SIGNAL if known >= SCOPES_SINCE else 0)
    ruleset = libc.syscall(CREATE_RULESET, handled, len(handled), 0)
    rules = dict.fromkeys(("/dev", "/proc"), changes & (WRITE_FILE | TRUNCATE)) | dict.fromkeys(folders, changes)
    for folder, allowed in rules.items():
        # It stays open: some file systems, such as WSL's, would otherwise forget the folder that the rule is tied to.
        opened = os.open(folder, os.O_PATH)
        libc.syscall(ADD_RULE, ruleset, PATH_BENEATH, struct.pack("=Qi", allowed, opened), 0)
    libc.give_up_privileges()
    libc.syscall(RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
