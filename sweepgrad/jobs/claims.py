"""Keep the tasks that run side by side from using a file that another of them writes, such as /tmp/cache.pt.

A round claims each file that it writes, until it ends. A cell of another that comes to that file fails before it
touches it, and is run again alone. It sees what goes through Python's `open`, a rename, a removal or `torch.save`.
"""

import hashlib
import os
import re
import sys
from collections.abc import Callable
from typing import Any

from sweepgrad.folder.round import Round
from sweepgrad.folder.store import Store, locked
from sweepgrad.jobs.failures import FILE_TAKEN
from sweepgrad.measure.patching import wrap
from sweepgrad.sandbox.files import libraries

# Libraries make these safe for several processes.
SHARED = re.compile(r"^/(dev|proc|sys)/|/(\.cache|__pycache__|\.triton|torchinductor_[^/]*)/|\.lock$")
REPLACING = {"os.rename": 1, "os.remove": 0}  # audit events, with the argument that names the file


class FileTaken(BaseException):
    """It unwinds the task, past its `except Exception`."""


class Claims:
    def __init__(self, store: Store, round: Round) -> None:
        """For the rest of this process's life."""
        import torch

        self.round, self.folder = round.path, round.path.parent / "claims"  # a link to its round for each file
        self._not_the_users = (f"{store.cells}/", f"{store.jobs}/", f"{store.locks}/", *libraries.FOLDERS)
        self.folder.mkdir(exist_ok=True)
        sys.addaudithook(self._hear)
        wrap(torch, "save", self._save)

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            is_a_log = arguments[2] & os.O_APPEND
            self._use(None if is_a_log else arguments[0], writes=arguments[2] & os.O_ACCMODE != os.O_RDONLY)
        elif event in REPLACING:
            self._use(arguments[REPLACING[event]], writes=True)

    def _save(self, original: Callable[..., Any], obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        self._use(f, writes=True)  # It opens the file in C++.
        return original(obj, f, *args, **kwargs)

    def _use(self, file: Any, writes: bool) -> None:
        if not isinstance(file, str | os.PathLike):
            return
        path = os.path.abspath(os.fsdecode(file))
        if path.startswith(self._not_the_users) or SHARED.search(path):
            return
        claim = self.folder / hashlib.sha256(os.fsencode(path)).hexdigest()
        if writes:
            with locked(self.folder / "lock"):
                if not claim.exists():  # There is none, or its round has ended.
                    claim.unlink(missing_ok=True)
                    claim.symlink_to(self.round)
        if claim.exists() and claim.readlink() != self.round:
            raise FileTaken(f"{FILE_TAKEN} {path}.")
