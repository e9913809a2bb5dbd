"""submitit's jobs inherit this process's environment, and it offers no way to give them another."""

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping

from sweepgrad.jobs.job import set_variables

_lock = threading.RLock()  # Sweeps may be run from several threads.


@contextlib.contextmanager
def changed(variables: Mapping[str, str | None]) -> Iterator[None]:
    with _lock:
        before = read(*variables)
        set_variables(variables)
        try:
            yield
        finally:
            set_variables(before)


def read(*names: str) -> dict[str, str | None]:
    with _lock:
        return {name: os.environ.get(name) for name in names}
