"""This process's variables. submitit's jobs inherit them, and it offers no way to give them others."""

import contextlib
import os
from collections.abc import Iterator, Mapping

from sweepgrad.secrets.variables import LOCK, current

__all__ = ["called_as", "changed", "current", "read", "set_variables"]


def read(*names: str) -> dict[str, str | None]:
    with LOCK:
        return {name: os.environ.get(name) for name in names}


@contextlib.contextmanager
def changed(variables: Mapping[str, str | None]) -> Iterator[None]:
    with LOCK:
        before = read(*variables)
        set_variables(variables)
        try:
            yield
        finally:
            set_variables(before)


def set_variables(variables: Mapping[str, str | None]) -> None:
    """None unsets one."""
    for name, value in variables.items():
        os.environ.pop(name, None)
        if value is not None:
            os.environ[name] = value


def called_as() -> str:
    """How to type sweepgrad, in a command to copy. `./run` has it in an environment that is not activated."""
    return os.environ.get("SWEEPGRAD_CALLED_AS", "python -m sweepgrad")
