"""The GPU's random generator, which is not the CPU's.

Scripts count on that: ranks with one seed shuffle alike on the CPU, however many numbers each has drawn on its GPU.
"""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sweepgrad.measure.patching import wrap
from sweepgrad.runtime import randomness
from sweepgrad.sandbox.standin.gpus import Gpus
from sweepgrad.sandbox.standin.tensors import draws_on_a_gpu, first_tensor
from sweepgrad.sandbox.standin.views import called_from_outside, calling_file, show, show_wrapped, wrap_operator

Call = Callable[..., Any]
FACTORIES = ("rand", "randn", "randint", "randperm", "normal", "rand_like", "randn_like", "randint_like")
SAMPLERS = ("multinomial", "bernoulli", "poisson", "binomial", "_standard_gamma", "_sample_dirichlet")
IN_PLACE = ("normal_", "uniform_", "random_", "bernoulli_", "exponential_", "cauchy_", "geometric_", "log_normal_")
LOADERS = str(Path(torch.utils.data.__file__).parent)  # A sampler draws on the host, whatever made its weights.
CHOSEN = ContextVar("torch's default generator is the right one for this draw", default=False)
OFFSET = 0x9E3779B9  # With one seed, the two generators must still give different numbers.
GENERATOR = torch.Generator()


def install(gpus: Gpus) -> None:
    _seed(torch.initial_seed())
    functions = {
        "initial_seed": lambda: GENERATOR.initial_seed() ^ OFFSET,
        "get_rng_state": lambda device=None: GENERATOR.get_state(),
        "get_rng_state_all": lambda: [GENERATOR.get_state() for _ in range(gpus.claimed)],
        "set_rng_state": _set_state,
        "set_rng_state_all": lambda new_states: _set_state(new_states[gpus.current % len(new_states)]),
    }
    for module in (torch.cuda, torch.cuda.random):
        for name, function in functions.items():
            show(module, name, function)
        for name in ("manual_seed", "manual_seed_all"):  # torch.manual_seed calls one of them too.
            wrap(module, name, lambda _, seed: _seed(seed))
    show_wrapped(torch.random, "fork_rng", lambda original, devices=None, *args, **kw: original([], *args, **kw))
    wrap(torch, "get_rng_state", _get_both_states)
    wrap(torch, "set_rng_state", _set_both_states)
    for name in (*FACTORIES, *SAMPLERS):
        wrap_operator(torch, name, partial(_draw, gpus))
    for name in (*IN_PLACE, "multinomial", "bernoulli"):
        wrap(Tensor, name, partial(_draw, gpus))
    gpus.on_first_use += [_take_over_dropout, lambda: randomness.OF_THE_STAND_IN.append(GENERATOR)]


def _seed(seed: int) -> None:
    GENERATOR.manual_seed(int(seed) ^ OFFSET)


def _set_state(new_state: Tensor, device: Any = None) -> None:
    if new_state.shape == GENERATOR.get_state().shape:  # A checkpoint may hold a real GPU's.
        GENERATOR.set_state(new_state)


def _get_both_states(original: Call) -> Any:
    """Activation checkpointing and fork_rng see no GPU, and would put back the CPU's state alone."""
    state = original()
    if not called_from_outside():
        state.of_the_gpu = GENERATOR.get_state()
    return state


def _set_both_states(original: Call, new_state: Any) -> None:
    original(new_state)
    if hasattr(new_state, "of_the_gpu"):
        GENERATOR.set_state(new_state.of_the_gpu)


def _draw(gpus: Gpus, original: Call, *args: Any, **kwargs: Any) -> Any:
    if CHOSEN.get() or kwargs.get("generator") is not None:
        return original(*args, **kwargs)
    if kwargs.get("device") is not None:
        on_gpu = gpus.index(kwargs["device"]) is not None
    else:
        like = first_tensor(args, kwargs)
        on_gpu = like is not None and gpus.used and draws_on_a_gpu(like) and not calling_file().startswith(LOADERS)
    default, token = torch.default_generator, CHOSEN.set(True)
    if on_gpu:
        of_the_cpu = default.get_state()
        default.set_state(GENERATOR.get_state())  # Not all of these take a generator.
    try:
        return original(*args, **kwargs)
    finally:
        CHOSEN.reset(token)
        if on_gpu:
            GENERATOR.set_state(default.get_state())
            default.set_state(of_the_cpu)


@functools.cache
def _take_over_dropout() -> torch.library.Library:
    """On a CPU every kind of dropout ends in this operation. The kernel lasts as long as the result does."""
    operation, library = torch.ops.aten.bernoulli_.float, torch.library.Library("aten", "IMPL")

    def kernel(keys: Any, tensor: Tensor, p: float = 0.5, *, generator: Any = None) -> Any:
        below = keys.remove(torch._C.DispatchKey.BackendSelect)
        return operation.redispatch(below, tensor, p, generator=generator or (None if CHOSEN.get() else GENERATOR))

    library.impl(operation, kernel, "BackendSelect", with_keyset=True)
    return library
