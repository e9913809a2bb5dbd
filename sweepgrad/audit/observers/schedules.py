"""What a script's schedulers will do after the compared updates. One that steps each epoch may not move within them."""

import contextlib
import copy
import types
import warnings
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
from torch.optim.lr_scheduler import ChainedScheduler, LRScheduler, ReduceLROnPlateau, SequentialLR

from sweepgrad.ledger import Sketch
from sweepgrad.measure.patching import wrap

Call = Callable[..., Any]
AHEAD = 1000  # steps of a scheduler, which take about 10 ms


class Schedules:
    def __init__(self) -> None:
        self._built: list[weakref.ref[Any]] = []
        self._watched: set[type] = set()
        self._told: set[int] = set()  # The script tells these their epoch, so their own count says nothing.
        for kind in (LRScheduler, ReduceLROnPlateau, SequentialLR, ChainedScheduler):
            wrap(kind, "__init__", self._new)

    def _new(self, original: Call, scheduler: Any, *args: Any, **kwargs: Any) -> None:
        original(scheduler, *args, **kwargs)
        self._built.append(weakref.ref(scheduler))
        if type(scheduler) not in self._watched:
            self._watched.add(type(scheduler))
            wrap(type(scheduler), "step", self._step)

    def _step(self, original: Call, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        if any(value is not None for value in (*args, *kwargs.values())):
            self._told.add(id(scheduler))
        return original(scheduler, *args, **kwargs)

    def _alive(self) -> dict[str, Any]:
        found = [scheduler for ref in self._built if (scheduler := ref()) is not None]
        inner = {
            id(part) for scheduler in found for value in vars(scheduler).values() for part in _schedulers_in(value)
        }
        found = list({id(scheduler): scheduler for scheduler in found if id(scheduler) not in inner}.values())
        return {type(one).__name__ + (f" {n}" if len(found) > 1 else ""): one for n, one in enumerate(found, 1)}

    def names(self) -> list[str]:
        return list(self._alive())

    def numbers(self) -> dict[str, float]:
        """Of those that follow a metric, and so cannot be run ahead."""
        return {
            f"{key} of {name}": float(getattr(scheduler, key))
            for name, scheduler in self._alive().items()
            if isinstance(scheduler, ReduceLROnPlateau)
            for key in ("best", "num_bad_epochs")
        }

    def copies(self) -> dict[str, tuple[int, Any]]:
        """For `forecasts`. Where an optimizer has several, it is the script that decides which one steps."""
        counts = Counter(id(scheduler.optimizer) for scheduler in self._alive().values())
        return {
            name: (id(scheduler), _on_its_own(scheduler, _without_weights(scheduler.optimizer)))
            for name, scheduler in self._alive().items()
            if counts[id(scheduler.optimizer)] == 1 and not isinstance(scheduler, ReduceLROnPlateau)
        }

    def forecasts(self, copies: dict[str, tuple[int, Any]], steps: int = AHEAD) -> dict[str, Sketch]:
        """Call it once the script has stopped: its own function may set the rates."""
        return {
            name: _run_ahead(scheduler, steps) for name, (key, scheduler) in copies.items() if key not in self._told
        }


def _schedulers_in(value: Any) -> list[Any]:
    """Of an attribute, such as a SequentialLR's list."""
    parts = value if type(value) in (list, tuple) else [value]
    return [part for part in parts if isinstance(part, LRScheduler)]


def _without_weights(optimizer: Any) -> Any:
    """All that a scheduler needs of it."""
    groups = [{key: copy.copy(value) for key, value in group.items()} for group in optimizer.param_groups]
    return types.SimpleNamespace(
        param_groups=[group | {"lr": float(group.get("lr") or 0.0)} for group in groups],
        defaults=getattr(optimizer, "defaults", {}),
        step=None,
    )


def _on_its_own(scheduler: Any, optimizer: Any) -> Any:
    """A copy that steps this `optimizer`, as do the copies of the schedulers that it holds."""
    own = object.__new__(type(scheduler))
    for key, value in vars(scheduler).items():
        if isinstance(value, LRScheduler):
            vars(own)[key] = _on_its_own(value, optimizer)
        elif parts := _schedulers_in(value):
            vars(own)[key] = [_on_its_own(part, optimizer) for part in parts]
        else:
            vars(own)[key] = copy.copy(value) if type(value) in (list, dict) else value
    own.optimizer = optimizer
    return own


def _run_ahead(scheduler: Any, steps: int) -> Sketch:
    """The highest rate after each step."""
    rates: list[float] = []
    with warnings.catch_warnings(), contextlib.suppress(Exception):  # OneCycleLR raises at its end.
        warnings.simplefilter("ignore")
        for _ in range(steps):
            scheduler.step()
            rates.append(max(float(group["lr"]) for group in scheduler.optimizer.param_groups))
    return np.array(rates)
