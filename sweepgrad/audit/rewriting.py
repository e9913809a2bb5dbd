"""Give a run what its cell sets beside its arguments: variables, and other numbers in the user's files.

A file with another number in it is served from memory. The original is never written to. While a
pasted command is being read, this also notes the files and options in which the script may find its layout.
"""

import builtins
import io
import os
import sys
from collections import Counter
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any

from sweepgrad.audit.observers.options import Options
from sweepgrad.ledger import Seen
from sweepgrad.measure.patching import wrap
from sweepgrad.spec import launch, rewrites
from sweepgrad.spec.cell import Cell
from sweepgrad.spec.inputs import SUFFIXES
from sweepgrad.spec.source import MOST_FILES, is_library_file

Call = Callable[..., Any]


def install(cell: Cell, fact: Callable[..., None]) -> None:
    """`cell` is the layout that this run has: the twin's, if it is one."""
    if cell.is_pasted:
        Options(fact)
    elif not cell.rewrite:
        return
    files = Files(rewrites.edited(cell.rewrites()), fact if cell.is_pasted else lambda *_, **__: None)
    for owner in (builtins, io):
        wrap(owner, "open", files.open)
    wrap(io, "open_code", files.open_code)
    wrap(SourceFileLoader, "get_code", files.get_code)


def set_variables(cell: Cell) -> None:
    variables = {name: value for name, value in cell.variables().items() if name not in launch.SET_BY_SWEEPGRAD}
    if cell.device == "cpu" or "SLURM_STEP_ID" in os.environ:  # The GPUs have been chosen.
        variables.pop("CUDA_VISIBLE_DEVICES", None)
    for name in set(variables.pop(launch.UNSET, "").split(",")) - {*launch.SET_BY_SWEEPGRAD, "CUDA_VISIBLE_DEVICES"}:
        os.environ.pop(name, None)
    os.environ.update(variables)
    folders = filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))
    sys.path[:0] = (os.path.abspath(Path(cell.workdir or ".", folder)) for folder in folders)


def set_those_of_a_task(cell: Cell) -> None:
    """The variables by which srun or mpirun tells a rank its place, if the command was launched so."""
    for family in launch.OF_A_RANK.keys() & cell.variables().keys():
        os.environ.update({name: os.environ[torchruns] for name, torchruns in launch.OF_A_RANK[family].items()})


class Files:
    def __init__(self, edited: dict[Path, bytes], fact: Callable[..., None]) -> None:
        self.edited, self.fact = edited, fact
        self.noted: Counter[str] = Counter()  # by suffix, so that a data set of JSON files crowds out nothing else

    def _contents(self, file: Any) -> bytes | None:
        """None for a file that is read as it is. It notes the user's code and configs on the way."""
        if not isinstance(file, str | bytes | os.PathLike):
            return None
        name = os.fsdecode(file)
        may_hold_a_setting = name.lower().endswith(SUFFIXES) and "-packages/" not in name
        if not (may_hold_a_setting or any(name.endswith(path.name) for path in self.edited)):
            return None
        path = Path(os.path.realpath(name))
        if self.noted[path.suffix] < MOST_FILES and not is_library_file(path) and ".cache" not in path.parts:
            self.noted[path.suffix] += 1
            self.fact(Seen.READS, str(path), site="-")  # Looking up the real site would open more files.
        return self.edited.get(path)

    def open(self, original: Call, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if set(mode) & set("wax+") or (contents := self._contents(file)) is None:
            return original(file, mode, *args, **kwargs)
        stream = io.BytesIO(contents)
        stream.name = os.fspath(file)
        given = dict(zip(("buffering", "encoding", "errors", "newline"), args, strict=False)) | kwargs
        text: dict[str, Any] = {name: given.get(name) for name in ("encoding", "errors", "newline")}
        return stream if "b" in mode else io.TextIOWrapper(stream, **text)

    def open_code(self, original: Call, path: str) -> Any:
        contents = self._contents(path)
        return original(path) if contents is None else io.BytesIO(contents)

    def get_code(self, original: Call, loader: SourceFileLoader, name: str) -> CodeType:
        """Past the .pyc, which is neither read nor written for an edited module."""
        contents = self._contents(loader.path)
        return original(loader, name) if contents is None else loader.source_to_code(contents, loader.path)
