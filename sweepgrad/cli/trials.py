"""A search with Optuna in the terminal. Each batch of trials adds cells to one sweep, whose table comes at the end."""

import functools
import logging
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sweepgrad.analysis import best
from sweepgrad.cli.sweep import exit_status, progress
from sweepgrad.config.compose import Composer
from sweepgrad.config.grid import Grid
from sweepgrad.config.space import OptunaSpace
from sweepgrad.driver import sweep
from sweepgrad.errors import BadInput
from sweepgrad.report import terminal
from sweepgrad.results import CellResult
from sweepgrad.spec import values
from sweepgrad.spec.request import Request


class _NoValue(Exception):
    """The sweeper takes it for a failed trial, and raises it again if too many have failed."""


class _Previewed(Exception):
    """A dry run ends with the first batch, since the next depends on its results."""


@dataclass(frozen=True)
class _Return:
    """What the sweeper reads of a JobReturn."""

    value: float | None

    @property
    def return_value(self) -> float:
        if self.value is None:
            raise _NoValue
        return self.value


def run(composer: Composer) -> int:
    with composer.refusing():
        search = _Study(OptunaSpace(composer))

    import optuna  # only now, so that a refusal is quick

    optuna.logging.set_verbosity(logging.ERROR)
    logging.getLogger("hydra_plugins.hydra_optuna_sweeper").setLevel(logging.CRITICAL)
    if search.space.sweeper.custom_search_space:
        sys.path.append(os.getcwd())
    stopped = None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            composer.sweep(search.space.lines, search.launch)
    except _Previewed:
        terminal.say("These are Optuna's first trials. It draws the others from their results.")
        return 0
    except _NoValue:
        stopped = "The search was stopped, as more trials failed than hydra.sweeper.max_failure_rate allows."
    except Exception as error:
        if search.is_running or isinstance(error, BadInput | OSError):
            raise
        # The plugin also raises at a search's very end: with no best trial, or if the grid sampler's last one failed.
        if "Study.stop" not in str(error) and (search.has_a_value or search.count < search.space.sweeper.n_trials):
            stopped = f"Optuna raised {type(error).__name__}: {' '.join(str(error).split())}"
            if not search.count:
                raise BadInput(composer.secrets.message(stopped)) from None
    return search.conclude(stopped)


class _Study:
    def __init__(self, space: OptunaSpace) -> None:
        self.space = space
        self.count, self.has_a_value, self.is_running = 0, False, False
        self._trials: list[Grid] = []  # one cell each, and each cell once
        self._refusals: list[BadInput] = []
        self._last: tuple[Request, sweep.Outcome] | None = None
        self._warn, self._say = functools.cache(terminal.warn), functools.cache(terminal.say)

    def launch(self, jobs: Sequence[Sequence[str]], as_a_request: Callable[..., Any]) -> list[_Return]:
        self.is_running, known = True, len(self._trials)
        places = [self._place(lines) for lines in jobs]
        self.count += len(jobs)
        if len(self._trials) > known:
            cells, groups = [one.cells[0] for one in self._trials], [one.groups[0] for one in self._trials]
            typed = "".join(dict.fromkeys(one.typed for one in self._trials))
            as_a_request(replace(self._trials[-1], cells=cells, groups=groups, typed=typed), self._run)
        found = [_Return(None if place is None else self._value(place)) for place in places]
        self.has_a_value |= any(one.value is not None for one in found)
        self.is_running = False
        return found

    def _place(self, lines: Sequence[str]) -> int | None:
        try:
            trial = self.space.trial(lines)
        except BadInput as error:
            self._refusals.append(error)
            return None
        if trial.cells not in (known := [one.cells for one in self._trials]):
            self._trials.append(trial)
            return len(known)
        return known.index(trial.cells)

    def _run(self, request: Request) -> None:
        terminal.say(f"Optuna has drawn {self.count} of {values.counted(self.space.sweeper.n_trials, 'trial')}.")
        request = replace(request, grows=True, tried=self._tried())
        self._last = request, sweep.run(request, sweep.Listener(self._say, self._warn, progress))
        if request.options.dry_run:
            raise _Previewed
        cells = self._last[1].results.cells
        reported = list(dict.fromkeys(name for cell in cells for name in cell.metrics))
        if not best.among(self.space.metric, reported) and any(map(_has_trained, cells)):
            fix = f"the first trials report {', '.join(reported) or 'no held-out metric'}, so the search was stopped."
            raise values.refuse("best_by", self.space.options.best_by, fix)

    def _tried(self) -> frozenset[str]:
        results = self._last and self._last[1].results
        return (
            frozenset(cell.id for cell in results.cells + results.references + results.audits)
            if results
            else frozenset()
        )

    def _value(self, place: int) -> float | None:
        assert self._last
        cell = self._last[1].results.cells[place]
        name = best.among(self.space.metric, list(cell.metrics))
        return None if name is None or best.is_miscounted(cell) else cell.metrics[name]

    def conclude(self, stopped: str | None) -> int:
        if self._last is None:
            raise self._refusals[0] if self._refusals else BadInput(str(stopped))
        request = replace(self._last[0], has_grown=True, tried=self._tried())
        outcome = sweep.run(request, sweep.Listener(lambda message: None, self._warn, progress))  # It only publishes.
        with terminal.hiding(request.secrets):
            terminal.print_results(outcome.results, {}, outcome.links)
            if self._refusals:
                count = len(self._refusals)
                terminal.warn(f"{count} of {self.count} trials made no cell. For the first: {self._refusals[0]}")
            if outcome.results.why_no_best:
                terminal.warn(f"best_by={request.options.best_by} names no setting: {outcome.results.why_no_best}")
            if stopped:
                terminal.warn(stopped)
        return exit_status(outcome.results, request.options.strict) or int(bool(stopped) or not self.has_a_value)


def _has_trained(cell: CellResult) -> bool:
    return cell.verdict not in ("failed", "skipped", None)
