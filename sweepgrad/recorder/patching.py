"""Wrap a library's function in place, and find the user's own line behind a call."""

import functools
import os
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

_NOT_THE_USERS = (
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parents[1]) + os.sep,
    "<",
)


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Make `owner.name(*args)` call `around(original, *args)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    wrapper.__prepare_scriptable__ = lambda: original  # type: ignore[attr-defined]
    setattr(owner, name, wrapper)


def user_site() -> str | None:
    """`file:line` of the innermost caller outside the libraries."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        name = frame.f_code.co_filename
        if not name.startswith(_NOT_THE_USERS) and "-packages/" not in name:
            return f"{name.removeprefix(os.getcwd() + os.sep)}:{frame.f_lineno}"
        frame = frame.f_back
    return None
