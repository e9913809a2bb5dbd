"""Keep a replay from leaving files behind. It may reach a checkpoint that the main run never got to.

What it writes over a file that was there goes to a scratch folder instead, and what it deletes stays. What it makes
anew is listed, and `plan.py` deletes that. Native code other than torch.save and safetensors is not seen.
"""

import builtins
import hashlib
import importlib
import importlib.util
import io
import os
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from sweepgrad.recorder.patching import wrap

Call = Callable[..., Any]
SYSTEM = ("/dev/", "/proc/", "/sys/")
_open = open


class FileGuard:
    def __init__(self, scratch: Path, own: tuple[Path, ...]) -> None:
        """All ranks share `scratch`. Nothing under `own`, where sweepgrad writes, is guarded."""
        scratch.mkdir(parents=True, exist_ok=True)
        self.scratch, self.unguarded = scratch, (*SYSTEM, *(os.path.realpath(path) + os.sep for path in own))
        for owner in (builtins, io):
            wrap(owner, "open", self._open)
        wrap(torch, "save", partial(self._save, "f"))
        if importlib.util.find_spec("safetensors"):
            wrap(importlib.import_module("safetensors"), "serialize_file", partial(self._save, "filename"))
        wrap(os, "open", self._open_descriptor)
        wrap(os, "mkdir", self._mkdir)
        for name in ("remove", "unlink", "rmdir"):
            wrap(os, name, self._remove)
        wrap(shutil, "rmtree", self._remove)
        for name in ("rename", "replace"):
            wrap(os, name, self._rename)

    def _guarded(self, path: Any) -> str | None:
        if not isinstance(path, str | bytes | os.PathLike):
            return None
        whole = os.path.abspath(os.fsdecode(path))
        return None if os.path.realpath(whole).startswith(self.unguarded) else whole

    def _beside(self, path: str, ending: str) -> str:
        return f"{self.scratch}/{hashlib.sha1(os.fsencode(path)).hexdigest()}{ending}"

    def _is_old(self, path: str) -> bool:
        made = (os.path.exists(self._beside(str(place), ".made")) for place in (path, *Path(path).parents))
        return os.path.lexists(path) and not any(made)

    def _note_if_new(self, path: str | None) -> None:
        if path and not os.path.lexists(path):
            with _open(self._beside(path, ".made"), "wb") as file:
                file.write(os.fsencode(path))

    def _for_writing(self, given: Any, keep: bool = False) -> Any:
        """`keep`: the file's contents will be read."""
        self._note_if_new(path := self._guarded(given))
        if not (path and os.path.isfile(path) and self._is_old(path)):
            return given
        if keep and not os.path.exists(self._beside(path, ".new")):
            shutil.copyfile(path, self._beside(path, ".new"))
        return self._beside(path, ".new")

    def _open(self, original: Call, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if set(mode) & set("wax+") and not kwargs.get("opener"):
            file = self._for_writing(file, keep="+" in mode and "w" not in mode)
        elif (path := self._guarded(file)) and os.path.exists(self._beside(path, ".new")):
            file = self._beside(path, ".new")
        return original(file, mode, *args, **kwargs)

    def _open_descriptor(self, original: Call, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        if flags & os.O_CREAT and flags & os.O_EXCL and kwargs.get("dir_fd") is None:  # as tempfile does
            self._note_if_new(self._guarded(path))
        return original(path, flags, *args, **kwargs)

    def _save(self, name: str, original: Call, *args: Any, **kwargs: Any) -> Any:
        """The path is the second argument, or is called `name`."""
        if name in kwargs:
            return original(*args, **kwargs | {name: self._for_writing(kwargs[name])})
        return original(args[0], self._for_writing(args[1]), *args[2:], **kwargs)

    def _mkdir(self, original: Call, path: Any, *args: Any, **kwargs: Any) -> None:
        self._note_if_new(self._guarded(path) if kwargs.get("dir_fd") is None else None)
        original(path, *args, **kwargs)

    def _remove(self, original: Call, path: Any, *args: Any, **kwargs: Any) -> None:
        guarded = self._guarded(path) if kwargs.get("dir_fd") is None else None
        if not (guarded and self._is_old(guarded)):
            original(path, *args, **kwargs)

    def _rename(self, original: Call, src: Any, dst: Any, **kwargs: Any) -> None:
        source, target = self._guarded(src), self._guarded(dst)
        if source and self._is_old(source):
            if os.path.isfile(source):
                shutil.copyfile(source, dst)
        elif target and self._is_old(target):
            if os.path.isfile(target):
                shutil.copyfile(src, dst)
                os.unlink(src)
        else:
            self._note_if_new(target)
            original(src, dst, **kwargs)
