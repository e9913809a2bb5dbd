"""Wrap a library's function in place, and find the user's own line behind a call."""

import functools
import linecache
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

_NOT_THE_USERS = (
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib", "scripts")),
    str(Path(__file__).parents[1]) + os.sep,
    "<",
)
ENTRY_POINT = re.compile(r"((sys\.)?exit\(|raise SystemExit\()?\w+\(\)\)?")  # such as sys.exit(main())
LINES: dict[str, str] = {}  # the text at each site that was asked for
_LEFT: list[str] = []  # the folder that sweepgrad was started in, if the script runs in another


def run_in(folder: str) -> None:
    """Sites stay relative to the folder that is left, so that two scripts of one name can be told apart."""
    _LEFT.append(os.getcwd())
    os.chdir(folder)


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Make `owner.name(*args)` call `around(original, *args)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    wrapper.__prepare_scriptable__ = lambda: original  # type: ignore[attr-defined]
    setattr(owner, name, wrapper)


def is_the_users(file: str) -> bool:
    return not file.startswith(_NOT_THE_USERS) and "-packages/" not in file


def users_frames() -> Iterator[FrameType]:
    """From the innermost outwards."""
    return (frame for frame, _ in traceback.walk_stack(sys._getframe(1)) if is_the_users(frame.f_code.co_filename))


def user_site() -> str | None:
    """`file:line` of the innermost caller outside the libraries. If that line called a library other than torch, the
    library's innermost line follows, after " > ". Where the library is the whole program, its line stands alone.
    """
    library = ""
    for frame, number in traceback.walk_stack(sys._getframe(1)):
        file = frame.f_code.co_filename
        if file == "<frozen runpy>":  # What lies beyond has started the script.
            break
        if is_the_users(file):
            own = site_of(file, number)
            return (
                library if library and ENTRY_POINT.fullmatch(LINES[own]) else " > ".join(filter(None, [own, library]))
            )
        package = file.partition("-packages/")[2].partition("/")[0]
        if not library and package not in ("", "torch", "sweepgrad", "tqdm"):
            library = site_of(file, number)
    return library or None


@functools.cache
def site_of(file: str, number: int) -> str:
    name = file.rpartition("-packages/")[2]
    if is_the_users(file):
        name = os.path.relpath(file, _LEFT[0]) if _LEFT else file.removeprefix(os.getcwd() + os.sep)
    LINES[f"{name}:{number}"] = linecache.getline(file, number).strip()[:200]
    return f"{name}:{number}"
