"""sweepgrad from Python. docs/python.md is the manual."""

import functools
import logging
import os
import warnings
from typing import Any

from sweepgrad.config import keywords
from sweepgrad.driver import sweep
from sweepgrad.folder.reader import Reader
from sweepgrad.folder.store import Store
from sweepgrad.report.progress import Progress
from sweepgrad.results import Results
from sweepgrad.spec import secrets, values

_log = logging.getLogger("sweepgrad")


def run(**keys: Any) -> Results:
    """Runs a sweep to its end, and returns each cell's verdict and figures.

        results = sweepgrad.run(task="digits", world_size=[1, 2], accum_steps=[1, 4], dir="out")
        results.assert_equivalent()

    It takes any key that `sweepgrad --help` lists. A list, tuple or range is an axis. `task` may be a top-level
    function that returns a Task. These keywords stand in for the names that Python cannot spell:

        dir             the sweep's folder; running into the same folder again resumes
        task_args       a dict of arguments for the task's function; a list of dicts is an axis
        wandb           a dict of the keys under wandb., such as mode, project and tags
        launcher        "local" or "slurm", with that launcher's keys in the dict `launcher_args`
        config_dir      your config folder. Each of its groups is a keyword too, as in model=["small", "large"]
        config_name     the config in it to start from

    A dotted key is given as **{"task_args.model.depth": [2, 4]}. `pair` takes a list of keys, `baseline` a dict, and
    `exclude` a list of dicts.

    It prints nothing: progress and warnings go to the logger "sweepgrad". A cell that fails does not raise, and gets
    the verdict "failed".

    Raises:
        ValueError: for bad input, before anything has run.
        AssertionError: with `strict=True`, as from `Results.assert_equivalent`.
    """
    __tracebackhide__ = True  # pytest then points at the caller's line.
    with secrets.of_input(keys, keys).kept_out_of_refusals():
        request, functions = keywords.read(keys)
    options = request.options
    say, warn = (functools.partial(_tell, level, request.secrets) for level in (logging.INFO, logging.WARNING))
    listener = sweep.Listener(say, warn, lambda reader: Progress(reader, say, None))
    with request.secrets.kept_out_of_refusals(), functions.on_disk(keep=not options.dry_run):
        for message in functions.check_modules():
            warnings.warn(message, stacklevel=2)  # Unlike a log's, pytest shows it when the test passes.
        outcome = sweep.run(request, listener)
    for line in outcome.links:
        say(line)
    if options.strict and not (options.dry_run or options.detach):
        outcome.results.assert_equivalent()
    return outcome.results


def load(dir: str | os.PathLike[str]) -> Results:
    """The results in a sweep's folder, as they stand. Raises ValueError if it is not a sweep's folder."""
    return Reader(Store(values.path("dir", dir))).results()


def _tell(level: int, hidden: secrets.Secrets, message: str) -> None:
    _log.log(level, values.printable(hidden.message(message.strip())))
