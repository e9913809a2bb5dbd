"""sweepgrad from Python. docs/sweeps.md is the manual."""

import contextlib
import functools
import logging
import os
import warnings
from collections.abc import Iterator
from typing import Any

from sweepgrad import tuning
from sweepgrad.config import keywords
from sweepgrad.driver import sweep
from sweepgrad.folder.store import Store
from sweepgrad.report.progress import Progress
from sweepgrad.report.public import Results, Tuning, read_results
from sweepgrad.secrets import hidden as secrets
from sweepgrad.spec import values
from sweepgrad.spec.request import Request

_log = logging.getLogger("sweepgrad")


def run(**keys: Any) -> Results:
    """Runs a sweep to its end, and returns each cell's verdict and figures.

        results = sweepgrad.run(task="digits", world_size=[1, 2], accum_steps=[1, 4], dir="out")
        results.assert_equivalent()

    It takes any key that `sweepgrad --help` lists. A list, tuple or range is an axis. `task` may be a top-level
    function that returns a Task. These keywords stand in for the names that Python cannot spell:

        dir             the sweep's folder; running into the same folder again resumes
        task_args       a dict of arguments for the task's function; a list of dicts is an axis
        script_args     likewise, for a script's own flags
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
    with _asking(keys, "-m") as (request, listener):
        outcome, options = sweep.run(request, listener), request.options
    for line in outcome.links:
        listener.say(line)
    results = Results(**vars(outcome.results))
    if options.strict and not (options.dry_run or options.detach):
        results.assert_equivalent()
    return results


def tune(**keys: Any) -> Tuning:
    """Searches for the fastest layout of a task or script that trains as one process does, at a fixed batch.

        found = sweepgrad.tune(task="text", effective_batch=256, memory_limit="12GiB", dir="out")
        print(found)
        sweepgrad.run(task="text", effective_batch=256, steps=5000, **found.best.settings)

    It takes the keywords of `run`. One value pins world_size, accum_steps or micro_batch, amp, sync, parallel or
    compile, and a list gives that key's candidates. `best` is None if no layout is equivalent.

    Raises:
        ValueError: for bad input, before anything has run.
        AssertionError: with `strict=True`, if there is no best layout.
    """
    __tracebackhide__ = True
    keys = {key: value for key, value in keys.items() if not tuning.is_left_open(key, value)}
    with _asking(keys, "tune") as (request, listener):
        answer, links = tuning.run(request, listener)
    for line in links:
        listener.say(line)
    found = Tuning(**vars(answer))
    if request.options.strict and not (request.options.dry_run or found.best):
        raise AssertionError(f"The search in {found.dir} found no layout.\n\n{found}")
    return found


def load(dir: str | os.PathLike[str]) -> Results:
    """The results in a sweep's folder, as they stand. Raises ValueError if it is not a sweep's folder."""
    return read_results(Store(values.path("dir", dir)))


@contextlib.contextmanager
def _asking(keys: dict[str, Any], command: str) -> Iterator[tuple[Request, sweep.Listener]]:
    with secrets.of_input(keys, keys).kept_out_of_refusals():
        request, functions = keywords.read(keys, command)
    say, warn = (functools.partial(_tell, level, request.secrets) for level in (logging.INFO, logging.WARNING))
    with request.secrets.kept_out_of_refusals(), functions.on_disk(keep=not request.options.dry_run):
        for message in functions.check_modules():
            warnings.warn(message, stacklevel=4)  # Unlike a log's, pytest shows it when the test passes.
        yield request, sweep.Listener(say, warn, lambda reader: Progress(reader, say, None))


def _tell(level: int, hidden: secrets.Secrets, message: str) -> None:
    _log.log(level, values.printable(hidden.message(message.strip())))
