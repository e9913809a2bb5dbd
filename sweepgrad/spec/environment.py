"""This process's variables. submitit's jobs inherit them, and it offers no way to give them others."""

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping

_lock = threading.RLock()  # Sweeps may be run from several threads.


def current() -> dict[str, str]:
    """A copy, without what another thread has changed to start a job."""
    with _lock:
        return dict(os.environ)


def read(*names: str) -> dict[str, str | None]:
    with _lock:
        return {name: os.environ.get(name) for name in names}


@contextlib.contextmanager
def changed(variables: Mapping[str, str | None]) -> Iterator[None]:
    with _lock:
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
