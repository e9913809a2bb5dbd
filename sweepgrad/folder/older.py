"""Stand in for what the folders of older releases did not note."""

import contextlib
import itertools
import os
from pathlib import Path

from sweepgrad.folder.files import Json
from sweepgrad.folder.store import written_by_a_sweep
from sweepgrad.spec import inputs

MOST_FOLDERS = 2000


def last_edit_of_settings(top: Path) -> float:
    """Among the first files under `top`, outside hidden folders and sweeps."""
    times = [0.0]
    for parent, folders, names in itertools.islice(os.walk(top), MOST_FOLDERS):
        ours = {"wandb", "__pycache__", *written_by_a_sweep(parent, [*folders, *names])}
        folders[:] = [name for name in folders if name not in ours and not name.startswith(".")]
        for name in (name for name in names if name not in ours and inputs.may_hold_settings(name)):
            with contextlib.suppress(OSError):
                times.append(os.stat(f"{parent}/{name}").st_mtime)
    return max(times)


def ranks_shared(record: Json) -> str | None:
    """A task's record once had it only as a part of `timing_caveat`."""
    caveats = (record.get("timing_caveat") or "").split("; ")
    return next((caveat for caveat in caveats if " ranks shared " in caveat), None)
