"""The GPU's random generator. The CPU's does its work, so seeding the GPU's must not change the CPU's stream."""

from collections.abc import Callable
from typing import Any

import torch

from sweepgrad.audit.standin.gpus import Gpus
from sweepgrad.audit.standin.views import show, show_wrapped
from sweepgrad.recorder.patching import wrap

Call = Callable[..., Any]


def install(gpus: Gpus) -> None:
    own: list[torch.Generator] = []  # one, if the script gave the GPU a seed that the CPU does not have

    def manual_seed(seed: int) -> None:
        own[:] = [] if seed == torch.initial_seed() else [torch.Generator().manual_seed(int(seed))]

    def seed_both(original: Call, *args: Any, **kwargs: Any) -> Any:
        own.clear()
        return original(*args, **kwargs)

    def pick(original: Call, *args: Any, **kwargs: Any) -> Any:
        """These may pick the examples, which ranks with one seed for their GPUs must pick alike."""
        if own and gpus.index(kwargs.get("device")) is not None and kwargs.get("generator") is None:
            kwargs["generator"] = own[0]
        return original(*args, **kwargs)

    def set_state(new_state: torch.Tensor, device: Any = None) -> None:
        if new_state.shape == torch.get_rng_state().shape:  # A checkpoint may hold a real GPU's.
            torch.set_rng_state(new_state)

    functions = {
        "manual_seed": manual_seed,
        "manual_seed_all": manual_seed,
        "initial_seed": lambda: own[0].initial_seed() if own else torch.initial_seed(),
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "get_rng_state_all": lambda: [torch.get_rng_state() for _ in range(gpus.claimed)],
        "set_rng_state": set_state,
        "set_rng_state_all": lambda new_states: set_state(new_states[gpus.current % len(new_states)]),
    }
    for module in (torch.cuda, torch.cuda.random):
        for name, function in functions.items():
            show(module, name, function)
    show_wrapped(torch.random, "fork_rng", lambda original, devices=None, *args, **kw: original([], *args, **kw))
    wrap(torch.cuda, "manual_seed_all", seed_both)  # torch.manual_seed calls it
    for name in ("randperm", "randint"):
        wrap(torch, name, pick)
