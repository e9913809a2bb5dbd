"""Seed every generator that a model may draw from, notice a draw, or replace random numbers by constants."""

import contextlib
import functools
import math
import random
import statistics
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._ops import HigherOrderOperator
from torch.utils._python_dispatch import TorchDispatchMode

from sweepgrad.runtime import generators
from sweepgrad.runtime.batches import tensors
from sweepgrad.runtime.shards import local

OWN_GENERATORS: list[Any] = []  # that the model, the data or the loss in this process holds; see generators.py
OF_THE_STAND_IN: list[torch.Generator] = []  # one, where a CPU stands in for a script's GPU
DROPOUT = ("bernoulli_",)
# Tagged as random. One only prepares cuDNN's RNNs, whose rate is set to 0 below, and the other keeps all or nothing.
NO_DRAWS = ("_cudnn_init_dropout_state", "native_dropout")
PICKING = ("randint", "randint_like")
DISTRIBUTIONS = {"rand": "uniform", "randn": "normal", "randint": "whole", "randperm": "permuted"}  # in words
HALF = (torch.float16, torch.bfloat16)
FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)


def seed_all(*parts: int | str) -> None:
    """One integer seeds as `torch.manual_seed` would; several parts name a stream of their own."""
    seed = parts[0] if len(parts) == 1 and isinstance(parts[0], int) else zlib.crc32(repr(parts).encode())
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized() or OF_THE_STAND_IN:
        torch.cuda.manual_seed_all(seed)
    for number, generator in enumerate(OWN_GENERATORS, 1):
        generators.seed(generator, (seed + number) % 2**32)


def every_generator() -> list[Any]:
    on_gpu = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    return [torch.default_generator, *on_gpu, *OF_THE_STAND_IN, *generators.GLOBAL, *OWN_GENERATORS]


@contextlib.contextmanager
def put_back() -> Iterator[None]:
    """Later draws are as if there had been none inside."""
    states = [(generator, generators.get_state(generator)) for generator in every_generator()]
    yield
    for generator, saved in states:
        generators.set_state(generator, saved)


def state() -> tuple[int, int]:
    """Of torch's generators, and of NumPy's and `random`'s. Each changes when anything draws from them."""
    every = every_generator()
    in_torch = hash(tuple(generators.digest(g) for g in every if isinstance(g, torch.Generator)))
    return in_torch, hash(tuple(generators.digest(g) for g in every if not isinstance(g, torch.Generator)))


def address_of(tensor: Tensor) -> int:
    """Of its storage, which its views and its `.data` share."""
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else 0


class OpWatcher(TorchDispatchMode):
    """Changes nothing. Notes the generators that are drawn from, what is written to, and whether ranks talk."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.generators: dict[int, torch.Generator] = {}
        self.collectives = False
        self.written: set[int] = set()  # the address of each storage

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(func, HigherOrderOperator):  # such as FlexAttention
            return func(*args, **kwargs or {})
        self.collectives |= "c10d" in func.namespace
        if func._schema.is_mutable:
            given = dict(zip((one.name for one in func._schema.arguments), args, strict=False)) | (kwargs or {})
            outputs = [
                given.get(one.name) for one in func._schema.arguments if one.alias_info and one.alias_info.is_write
            ]
            self.written.update(map(address_of, tensors(outputs)))
        for value in (*args, *(kwargs or {}).values()):
            if isinstance(value, torch.Generator):
                self.generators[value._cdata] = value  # type: ignore[attr-defined]
        return func(*args, **kwargs or {})


class Misaligned(Exception):
    """A micro-batch's draws are not rows of the whole batch's."""


class Tape:
    """The whole batch's draws, so that each micro-batch can get its own rows of them."""

    def __init__(self, examples: int) -> None:
        self.examples = examples
        self.draws: list[Tensor] = []
        self.shared = False  # some draw is for the batch as a whole, like the one that turns mixup on
        self._rows: range | None = None
        self._place = 0

    def rewind(self, rows: range) -> None:
        self._rows, self._place = rows, 0

    def play(self, result: Tensor) -> None:
        """Records until it is first rewound."""
        if self._rows is None:
            self.draws.append(result.clone())
            return
        if self._place == len(self.draws) or self.draws[self._place].dim() != result.dim():
            raise Misaligned
        draw, self._place = self.draws[self._place], self._place + 1
        axes = [axis for axis in range(result.dim()) if draw.shape[axis] != result.shape[axis]]
        if axes and [(draw.shape[axis], result.shape[axis]) for axis in axes] != [(self.examples, len(self._rows))]:
            raise Misaligned
        self.shared |= not axes and len(self._rows) < self.examples
        result.copy_(draw.narrow(axes[0], self._rows.start, len(self._rows)) if axes else draw)


class FrozenRandomness(TorchDispatchMode):
    """Each random element becomes one typical value, so dropout and noise treat all examples alike in any batch.

    `model.eval()` would not do: it also turns off BatchNorm's batch statistics, and leaves other noise on.
    With a `tape`, draws other than dropout's stay random and come from it: a mask that is all one value hides faults.
    """

    supports_higher_order_operators = True

    def __init__(self, tape: Tape | None = None) -> None:
        super().__init__()
        self.tape = tape
        self.escaped = False  # some draw has no typical value, and stayed random
        self.gathered = False  # tensors came from other ranks
        self.keep_fp32 = False  # ignore requests for half precision or less
        self.met_float8 = False  # among those requests
        self.holds = "all"  # or only "noise", which leaves draws that may pick examples, or only "dropout"
        # In place of the typical value, each draw is this quantile of its distribution, and dropout keeps everything.
        self.quantile: float | None = None
        self.on_dropout: Callable[[float, int], None] | None = None  # gets the rate, and the mask's size or 0 if fused
        self.on_draw: Callable[[str], None] | None = None  # gets the distribution of each other one that is held

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if self.keep_fp32 and kwargs.get("dtype") in (*HALF, *FLOAT8):
            self.met_float8 |= kwargs["dtype"] in FLOAT8
            kwargs["dtype"] = torch.float32
        if _is_ordinary(func):
            return func(*args, **kwargs)
        name = func.overloadpacket.__name__
        self.gathered |= "allgather" in name.replace("_", "")
        if self.on_dropout and (rate := _rate_of_dropout(name, _arguments(func, args, kwargs))):
            self.on_dropout(rate, args[0].numel() if name in (*DROPOUT, "native_dropout") else 0)
        if name == "native_dropout" and args[2] is not False and args[1] < 1:
            if self.quantile is not None:
                return args[0] / (1 - args[1]), torch.ones_like(args[0], dtype=torch.bool)
            # A GPU's dropout. As on a CPU, the mask is the share that is kept, which dropout's own factor undoes.
            return args[0].clone(), args[0].new_full((), 1 - args[1], dtype=torch.float32).expand(args[0].shape)
        if name == "native_dropout_backward" and args[1].is_floating_point():
            return args[0].clone()
        if name in NO_DRAWS:
            return func(*args, **kwargs)
        if "attention" in name or "rnn" in name:
            return _without_dropout(func, args, kwargs)
        result = func(*args, **kwargs)
        if torch.Tag.nondeterministic_seeded in func.tags and isinstance(result, Tensor) and self._is_held(name):
            self._replace(result, name, _arguments(func, args, kwargs))
        return result

    def _is_held(self, name: str) -> bool:
        if self.holds == "dropout":
            return name in DROPOUT
        return not (self.holds == "noise" and name in PICKING)

    def _replace(self, draw: Tensor, name: str, arguments: dict[str, Any]) -> None:
        if self.tape is not None and name not in (*DROPOUT, "randperm") and "rrelu" not in name:
            self.tape.play(draw)
            return
        kind = name.rstrip("_").removesuffix("_like")
        is_dropout = name in DROPOUT and isinstance(arguments.get("p"), float)
        if self.on_draw and not is_dropout and name != "random_":
            self.on_draw(DISTRIBUTIONS.get(kind, kind))
        typical = _typical(kind, arguments)
        if self.quantile is not None:
            typical = 1.0 if is_dropout else _at_quantile(kind, arguments, self.quantile)
        if typical is not None:
            local(draw).copy_(torch.as_tensor(typical >= 0.5 if draw.dtype == torch.bool else typical))
        elif name != "random_":  # A DataLoader draws its seeds with random_.
            self.escaped = True


class FrozenInEagerMode(FrozenRandomness):
    """For a process that compiles nothing. To hide a mode from the compiler costs more than most operations."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """FlexAttention traces a function even so, and the script's own mode may lie over this one then."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not kwargs and _is_ordinary(func):
            return func(*args)
        return super().__torch_dispatch__(func, types, args, kwargs)


def _without_dropout(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls a fused kernel, which takes its rate of dropout as an argument, forward and backward."""
    rates, schema = ("dropout_p", "dropout"), func._schema.arguments
    args = [0.0 if argument.name in rates else value for argument, value in zip(schema, args, strict=False)]
    return func(*args, **kwargs | {key: 0.0 for key in rates if key in kwargs})


def _rate_of_dropout(name: str, given: dict[str, Any]) -> float:
    if name in DROPOUT and isinstance(given.get("p"), float):
        return float(1 - given["p"])
    rate = given["p"] if name == "native_dropout" else given.get("dropout_p", given.get("dropout", 0.0))
    return float(rate) if given.get("train") is not False else 0.0


def _arguments(func: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """All of them by name. torch does not pass one that has its default value."""
    schema = func._schema.arguments
    defaults = {argument.name: argument.default_value for argument in schema if argument.has_default_value()}
    return defaults | {argument.name: value for argument, value in zip(schema, args, strict=False)} | kwargs


@functools.cache
def _is_ordinary(func: Any) -> bool:
    if isinstance(func, HigherOrderOperator):  # such as FlexAttention, which has no dropout
        return True
    name = func.overloadpacket.__name__.replace("_", "")
    special = any(word in name for word in ("allgather", "dropout", "attention", "rnn"))
    return not special and torch.Tag.nondeterministic_seeded not in func.tags


def _typical(name: str, given: dict[str, Any]) -> Any:
    if name == "bernoulli":
        return given.get("p", given["self"])
    if name in ("rand", "uniform"):
        return (given.get("from", 0.0) + given.get("to", 1.0)) / 2
    if name in ("randn", "normal"):
        return given.get("mean", 0.0) + 0.5 * given.get("std", 1.0)  # not the mean, which would turn the noise off
    if name == "randint":
        return (given.get("low", 0) + given["high"]) // 2
    return 1.0 if name == "exponential" else None


def _at_quantile(name: str, given: dict[str, Any], quantile: float) -> Any:
    if name == "bernoulli":
        return (given.get("p", given["self"]) > quantile) * 1.0  # as `rand() < p` is
    if name in ("rand", "uniform"):
        return given.get("from", 0.0) * (1 - quantile) + given.get("to", 1.0) * quantile
    if name in ("randn", "normal"):
        return given.get("mean", 0.0) + statistics.NormalDist().inv_cdf(quantile) * given.get("std", 1.0)
    if name == "randint":
        return given.get("low", 0) + int(quantile * (given["high"] - given.get("low", 0)))
    return -math.log(1 - quantile) / given.get("lambd", 1.0) if name == "exponential" else None
