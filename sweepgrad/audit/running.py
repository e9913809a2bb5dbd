"""Run a script in this process, as `python SCRIPT` would in a new one."""

import atexit
import contextlib
import gc
import os
import random
import runpy
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NoReturn
from unittest import mock

import numpy as np
import psutil
import torch

from sweepgrad.audit.observers import printing
from sweepgrad.errors import TaskError
from sweepgrad.runtime import imports


class Stop(BaseException):
    """Unwinds the script, past its `except Exception`."""


class _Exit(BaseException):
    """The script has called os._exit(0)."""


@contextlib.contextmanager
def as_a_new_process(keeps_its_files: bool) -> Iterator[None]:
    """At the end, it runs the script's exit handlers. Raises TaskError if the script exits with an error."""
    atexit._clear()  # The exit handlers that came with the fork are not the script's.
    torch.default_generator.seed()  # A forked process would repeat its parent's numbers, and its siblings'.
    np.random.seed()
    random.seed()
    own_open_files = _files_being_written()
    try:
        yield
    except SystemExit as exit:
        raise TaskError(f"The script exited with {exit.code!r}.") from None
    atexit._run_exitfuncs()
    if keeps_its_files and _files_being_written() - own_open_files:
        gc.collect()  # Closes those that the script left open.


def to_its_end(command: list[str], own_files: list[Path], on_line: Callable[[str], None] | None) -> bool:
    """False if it was stopped first. Raises what the script raised. `on_line` gets each line that it prints."""
    tees = [printing.Tee(stream, on_line) for stream in (sys.stdout, sys.stderr)] if on_line else []
    if tees:
        sys.stdout, sys.stderr = tees
    try:
        with mock.patch("os._exit", partial(_exit, os._exit, os.getpid())):
            _run_as_main(command, own_files)
    except Stop:
        return False
    except _Exit:
        pass
    except SystemExit as exit:
        if exit.code not in (0, None):
            raise
    finally:
        for tee in tees:
            tee.end_line()
    return True


def _exit(original: Callable[[int], NoReturn], pid: int, status: int) -> NoReturn:
    """Scripts call os._exit to get past a teardown that hangs, so their exit handlers stay unrun."""
    if os.getpid() != pid or threading.current_thread() is not threading.main_thread():
        original(status)
    atexit._clear()
    raise SystemExit(status) if status else _Exit


def _files_being_written() -> set[str]:
    return {file.path for file in psutil.Process().open_files() if file.mode != "r"}


def _run_as_main(command: list[str], own_files: list[Path]) -> None:
    if command[0] == "-m":
        sys.argv = command[1:]
        imports.put_first(os.getcwd(), own_files)
        runpy.run_module(command[1], run_name="__main__", alter_sys=True)
    else:
        path = Path(os.path.expanduser(command[0]))
        sys.argv = list(command)
        imports.put_first(str(path.resolve().parent), own_files)
        runpy.run_path(str(path.absolute()), run_name="__main__")
