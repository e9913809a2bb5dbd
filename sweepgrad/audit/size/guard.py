"""Stop a script before its model fills the memory, or once it is seen to be too slow."""

import time
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import nn

from sweepgrad.ledger import Seen
from sweepgrad.measure.patching import wrap
from sweepgrad.spec import machine
from sweepgrad.spec.values import counted, size

BYTES_OF_A_PARAMETER = 20  # in fp32: itself, its gradient, DDP's bucket and Adam's two moments
LONGEST_RUN_S = 600  # of training in one run
FIRST_UPDATE_S = 20  # It may take this long in any case, since it includes warming up.
LONGEST_EVALUATION_S = 60  # of forwards without a gradient, one after another
TIMED_UPDATES = 2  # that follow the first

Call = Callable[..., Any]


def in_words(parameters: int) -> str:
    unit, scale = ("B", 1e9) if parameters >= 1e9 else ("M", 1e6) if parameters >= 1e6 else ("", 1)
    return f"{parameters / scale:,.{1 if unit else 0}f}{unit}"


class Guard:
    def __init__(self, ranks: int, gpus: int, fact: Callable[..., None], give_up: Callable[[str], NoReturn]) -> None:
        """`ranks` and `gpus` are this node's. It is made before the stand-in shows other GPUs."""
        self.ranks, self.fact, self.give_up = ranks, fact, give_up
        self.free, self.where = machine.free_memory_if_alone(), "this machine has {} free"
        if gpus:
            self.free = sum(torch.cuda.get_device_properties(gpu).total_memory for gpu in range(min(gpus, ranks)))
            self.where = "the GPUs have {}"
        self._sizes: weakref.WeakKeyDictionary[nn.Module, dict[str, int]] = weakref.WeakKeyDictionary()
        self._at_most = 0  # parameters, with those that are gone or were replaced
        self._is_full = False
        self._began: dict[int, float] = {}  # by the updates so far
        self._evaluating_since = 0.0

    def watch_the_model(self) -> None:
        nn.modules.module.register_module_parameter_registration_hook(self._count)  # type: ignore[arg-type]
        wrap(nn.Module, "to_empty", self._to_empty)
        for owner, name in ((nn.Module, "_apply"), (nn.Module, "load_state_dict"), (torch.optim.Optimizer, "__init__")):
            wrap(owner, name, self._unless_full)

    def _count(self, module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        """Its memory has not been touched yet. Beyond the limit the model is built on, but only to be counted."""
        if parameter.is_meta or nn.parameter.is_lazy(parameter) or type(module).__hash__ is None:
            return None
        self._sizes.setdefault(module, {})[name] = parameter.numel()
        self._at_most += parameter.numel()
        if not self._is_full and not self._fits(self._at_most):
            self._at_most = self._alive()
            self._is_full = not self._fits(self._at_most)
        return nn.Parameter(torch.empty_like(parameter, device="meta"), False) if self._is_full else None

    def _alive(self) -> int:
        return sum(sum(own.values()) for own in self._sizes.values())

    def _fits(self, parameters: int) -> bool:
        return parameters * BYTES_OF_A_PARAMETER * self.ranks <= self.free

    def _to_empty(self, original: Call, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        self.expect(sum(parameter.numel() for parameter in module.parameters()))
        return original(module, *args, **kwargs)

    def _unless_full(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        if self._is_full:
            self.expect(self._alive())
        return original(*args, **kwargs)

    def expect(self, parameters: int) -> None:
        """Of a model that is about to be loaded."""
        if self._is_full or not self._fits(parameters):
            self.give_up(self._refuse(parameters))

    def excuse(self) -> str | None:
        """For an error of a script that has gone on with parameters that hold nothing."""
        return self._refuse(self._alive()) if self._is_full else None

    def _refuse(self, parameters: int) -> str:
        each = parameters * BYTES_OF_A_PARAMETER
        text = (
            f"Training {in_words(parameters)} parameters takes about {size(each)} on each of "
            f"{counted(self.ranks, 'rank')}, and {self.where.format(size(self.free))}."
        )
        self.fact(Seen.TOO_LARGE, {"text": text, "kind": "model", "ranks": self.free // max(each, 1)})
        return f"{text} Set size=small for a small copy, or size=full to try it all the same."

    def look_at_the_clock(self, done: int, steps: int) -> None:
        """Before each module's forward. `done` of `steps` updates have been made."""
        now, allowed = time.monotonic(), LONGEST_RUN_S / steps
        if not torch.is_grad_enabled():
            self._evaluating_since = self._evaluating_since or now
            if now - self._evaluating_since > LONGEST_EVALUATION_S:
                self._is_too_slow(f"An evaluation takes over {LONGEST_EVALUATION_S} s here.")
            return
        self._evaluating_since = 0.0
        seconds = now - self._began.setdefault(done, now)
        if done == 0 and seconds > max(FIRST_UPDATE_S, allowed):
            self._is_too_slow(f"An update takes over {seconds:.0f} s here.")
        is_timed = done == 1 + TIMED_UPDATES and seconds == 0
        if is_timed and (seconds := (now - self._began.get(1, now)) / TIMED_UPDATES) > allowed:
            self._is_too_slow(f"An update takes {seconds:.0f} s here.")

    def _is_too_slow(self, text: str) -> NoReturn:
        self.fact(Seen.TOO_LARGE, {"text": text, "kind": "time", "ranks": self.ranks})
        self.give_up(text)
