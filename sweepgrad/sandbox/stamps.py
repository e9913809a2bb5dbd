"""From the journals of a run to the stamps that its result rests on, in the form of spec/inputs.py."""

import contextlib
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from sweepgrad.sandbox.entry import Sandbox
from sweepgrad.sandbox.preload import loaded
from sweepgrad.spec import inputs

# How code names a variable. Only the rank's own Python is watched, so this stands in for the programs that it starts.
VARIABLE = re.compile(r"""\$\{?([A-Z][A-Z\d_]+)|(?:environ\[|environ\.get\(|getenv\()["'](\w+)""")


def of(sandbox: Sandbox, variables: dict[str, str]) -> dict[str, str]:
    """`variables` are the stamps of those that the sweep was started with."""
    notes = sandbox.round.notes
    if notes("untraced"):
        return inputs.UNKNOWN
    read = {note["path"]: note["stamp"] for note in reversed(notes("read"))}  # The first stamp counts.
    used = _looked_at(sandbox) | read
    if not sandbox.protects_files:  # It may have written some of them itself, and the sweep's are no input.
        own = tuple(f"{folder}/" for folder in (sandbox.round.path.parents[1], sandbox.folder.path.parent))
        used = {
            path: stamp
            for path, stamp in used.items()
            if not (f"{path}/".startswith(own) or inputs.changed({path: stamp}, {}))
        }
        read = {path: stamp for path, stamp in read.items() if path in used}
    stamps = {inputs.portable(path): stamp for path, stamp in used.items()}
    of_libraries = {note["path"] for note in notes("library")}
    stamps |= {path: stamp for path in of_libraries if (stamp := inputs.stamp(path, hashed=False))}
    if loaded.current and not sandbox.is_replay:
        stamps |= loaded.current.stamps
    names = {note["name"] for note in notes("variable")} | set(_variables_named_in(read))
    stamps |= {f"${name}": variables.get(f"${name}", inputs.ABSENT) for name in names if inputs.may_be_a_setting(name)}
    return stamps | {inputs.WORKDIR: os.getcwd()}


def _looked_at(sandbox: Sandbox) -> dict[str, str]:
    """What the run listed or asked after, except in a cache that its own downloads have since changed."""
    notes = sandbox.round.notes
    listings = Counter(note["path"] for note in notes("listed"))
    listings -= Counter(note["path"] for note in notes("listed to import"))
    looked = notes("looked") + [note for note in notes("listed") if note["path"] in listings]
    downloaded = tuple(f"{path}/" for note in notes("downloaded") for path in note["paths"])
    above = {f"{parent}/" for path in downloaded for parent in Path(path).parents}
    return {
        note["path"]: note["stamp"]
        for note in reversed(looked)
        if (folder := f"{note['path'].rstrip('/')}/") not in above and not folder.startswith(downloaded)
    }


def _variables_named_in(paths: Iterable[str]) -> Iterator[str]:
    for path in paths:
        if not path.endswith((".py", ".sh")):
            continue
        with contextlib.suppress(OSError):
            yield from (match[1] or match[2] for match in VARIABLE.finditer(Path(path).read_text(errors="replace")))
