"""Follow a DeepSpeed engine, which scales the loss, clips and steps by means of its own.

The recorder is told what an ordinary loop would have shown it: an unscale, a clip and one step. Each time that the
engine calls the real optimizer, the gradient that it hands over is held against that account.
"""

import contextlib
import traceback
import weakref
from collections import UserDict
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import Any, NoReturn
from unittest import mock

import torch
from torch import Tensor

from sweepgrad.audit.observers import limits, zero
from sweepgrad.measure.importing import when_imported
from sweepgrad.measure.patching import user_site, wrap
from sweepgrad.measure.recorder import Recorder
from sweepgrad.measure.weights import Weight
from sweepgrad.runtime.modes import without_our_modes

Call = Callable[..., Any]
BESIDE_THE_NORM = 1e-6  # DeepSpeed's clip adds it, as torch's does.
SAMPLED = 256  # elements of each tensor that are compared
SAME_GRADIENT, SAME_WEIGHTS = 1e-3, 0.1  # A step with zeros may have decayed the masters.
SCALES_THE_LOSS = ("scale_if_loss", "backward")  # in newer releases, and in older ones
WRAPS_THE_OPTIMIZER = ("_configure_zero_optimizer", "_configure_fp16_optimizer", "_configure_bf16_optimizer")


class Group(UserDict[str, Any]):
    """One of the real optimizer's, with the model's parameters where that has their masters."""

    def __init__(self, real: dict[str, Any], parameters: list[Tensor]) -> None:
        self.data, self.parameters = real, parameters

    def __getitem__(self, key: str) -> Any:
        return self.parameters if key == "params" else self.data[key]


class Unwrapped:
    """The optimizer as the script built it."""

    def __init__(self, inner: torch.optim.Optimizer) -> None:
        self.inner = inner
        self.held = [list(group["params"]) for group in inner.param_groups]
        self.weights: list[zero.Copied] = []
        self._groups = inner.param_groups

    @property
    def param_groups(self) -> list[Group]:
        if len(self.inner.param_groups) == len(self.held):  # During a step it may have one at a time.
            self._groups = self.inner.param_groups
        return [Group(*pair) for pair in zip(self._groups, self.held, strict=True)]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)


class Engines:
    def __init__(
        self,
        recorder: Recorder,
        give_up: Callable[[str], NoReturn],
        on_wrapped: Callable[[torch.optim.Optimizer, Any, list[Weight]], None],
    ) -> None:
        """`on_wrapped` gets the real optimizer, what stands for it from now on, and its weights."""
        self.recorder, self.give_up, self.on_wrapped = recorder, give_up, on_wrapped
        self.wanted_scale: Callable[[], float | None] = lambda: None  # by a replay
        self._in_fp16: list[weakref.ref[Any]] = []
        when_imported("deepspeed", self._watch)

    def loss_scales(self) -> list[float]:
        return [_loss_scale(engine) for ref in self._in_fp16 if (engine := ref()) is not None]

    def _watch(self, deepspeed: ModuleType) -> None:
        engine = deepspeed.DeepSpeedEngine
        for name in WRAPS_THE_OPTIMIZER:
            wrap(engine, name, self._wrap_the_optimizer)
        wrap(engine, "_configure_optimizer", self._check_the_layout)
        wrap(engine, "allreduce_gradients", self._reduce)
        wrap(engine, "clip_fp32_gradients", self._clip_in_fp32)
        wrap(engine, "_take_model_step", self._step)

    def _check_the_layout(self, original: Call, engine: Any, *args: Any, **kwargs: Any) -> Any:
        if engine.pipeline_parallelism:
            self.give_up(limits.PIPELINE)
        if engine.dp_world_size < torch.distributed.get_world_size() or max(engine.num_experts, default=0):
            self.give_up(limits.OTHER_SHARDING.format("DeepSpeed's tensor, sequence or expert parallelism"))
        return original(engine, *args, **kwargs)

    def _wrap_the_optimizer(self, original: Call, engine: Any, inner: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(inner, torch.optim.Optimizer):  # The engine only infers.
            return original(engine, inner, *args, **kwargs)
        optimizer = type(type(inner).__name__, (Unwrapped,), {})(inner)
        with self.recorder.paused():  # It may step once with zeros.
            wrapper = original(engine, inner, *args, **kwargs)
        with self._known_insides():
            optimizer.weights = list(zero.weights_of(wrapper, optimizer.held))
            if any(_apart(weight.used(), weight.values()) > SAME_WEIGHTS for weight in optimizer.weights):
                self.give_up(limits.OTHER_ENGINE)
        for name in SCALES_THE_LOSS:
            if engine.fp16_enabled() and hasattr(wrapper, name):
                wrap(wrapper, name, partial(self._scale, engine))
        self._in_fp16 += [weakref.ref(engine)] if engine.fp16_enabled() else []
        vars(engine)["_sweepgrad_optimizer"] = optimizer
        self.on_wrapped(inner, optimizer, optimizer.weights)
        return wrapper

    @contextlib.contextmanager
    def _known_insides(self) -> Iterator[None]:
        try:
            yield
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            traceback.print_exception(error)
            self.give_up(limits.OTHER_ENGINE)

    def _scale(self, engine: Any, original: Call, *args: Any, **kwargs: Any) -> Any:
        if wanted := self.wanted_scale():
            _scaler(engine).cur_scale = wanted
        self.recorder.expect_a_scale(_loss_scale(engine))
        return original(*args, **kwargs)

    def _reduce(self, original: Call, engine: Any, *args: Any, **kwargs: Any) -> Any:
        reduces = engine.zero_optimization_partition_gradients() or engine.is_gradient_accumulation_boundary()
        optimizer = vars(engine).get("_sweepgrad_optimizer")
        if reduces and optimizer and (track := self.recorder.track_of(optimizer)) and track.shared_with:
            track.mark("all_reduce", user_site)
        return original(engine, *args, **kwargs)

    def _clip_in_fp32(self, original: Call, engine: Any) -> Any:
        """Without ZeRO, where the script's optimizer steps the model's own parameters."""
        parameters = list(engine.module.parameters())
        with self.recorder.clipping(parameters, engine.gradient_clipping(), "norm") as clip:
            clip.norm = float(torch.nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None]))
            return original(engine)

    def _step(self, original: Call, engine: Any, *args: Any, **kwargs: Any) -> Any:
        if (optimizer := vars(engine).get("_sweepgrad_optimizer")) is None:
            return original(engine, *args, **kwargs)
        with self._known_insides():
            _copy_the_gradients(optimizer.weights)
        real = partial(self._real_step, engine, optimizer, _loss_scale(engine), optimizer.inner.step)
        wrapped = partial(self._wrappers_step, optimizer, engine.optimizer.step)
        with mock.patch.object(optimizer.inner, "step", real), mock.patch.object(engine.optimizer, "step", wrapped):
            return original(engine, *args, **kwargs)

    def _wrappers_step(self, optimizer: Unwrapped, original: Call, *args: Any, **kwargs: Any) -> Any:
        """It ends before the engine steps the scheduler."""
        with self.recorder.paused():
            result = original(*args, **kwargs)
        if self.recorder.in_step:
            self.recorder.optimizer_stepped()
        else:
            self.recorder.step_skipped(optimizer)
        for weight in optimizer.weights:
            weight.copy, weight.is_replaced = None, False
        return result

    def _real_step(self, engine: Any, optimizer: Unwrapped, scale: float, step: Call, *args: Any, **kwargs: Any) -> Any:
        with without_our_modes(), self._known_insides():
            if not self.recorder.in_step:
                self._unscale_and_clip(engine, optimizer, scale)
                self.recorder.optimizer_step(optimizer, (), {}, handed_on=False)
            for weight, gradient in _handed_over(optimizer):
                factor = kwargs.get("grad_scale", 1.0)  # which its own Adam applies
                if weight.is_replaced:
                    gradient.copy_(weight.copy / factor)
                elif _apart(gradient, weight.copy, factor) > max(SAME_GRADIENT, 2 * torch.finfo(gradient.dtype).eps):
                    self.give_up(limits.OTHER_ENGINE)
        return step(*args, **kwargs)

    def _unscale_and_clip(self, engine: Any, optimizer: Unwrapped, scale: float) -> None:
        copies = [weight.copy for weight in optimizer.weights if weight.copy is not None]
        if scale != 1:
            for copy in copies:
                copy.div_(scale)
            self.recorder.unscaled(optimizer)
        if (threshold := engine.gradient_clipping()) > 0:
            is_scaled = hasattr(engine.optimizer, "fp32_groups")  # The wrapper without flat tensors reports it so.
            with self.recorder.clipping([weight.parameter for weight in optimizer.weights], threshold, "norm") as clip:
                clip.norm = float(engine.optimizer._global_grad_norm) / (scale if is_scaled else 1)
                for copy in copies:
                    copy.div_(max(1.0, (clip.norm + BESIDE_THE_NORM) / threshold))


def _scaler(engine: Any) -> Any:
    wrapper = engine.optimizer
    return getattr(wrapper, "loss_scaler", None) or getattr(wrapper, "loss_scale_config", wrapper)


def _loss_scale(engine: Any) -> float:
    return float(_scaler(engine).cur_scale) if engine.fp16_enabled() else 1.0


@without_our_modes()
def _copy_the_gradients(weights: list[zero.Copied]) -> None:
    if weights and weights[0].parameter.is_cuda:
        torch.cuda.synchronize()  # They are reduced and offloaded on other streams.
    joined: dict[int, Tensor] = {}
    for weight in weights:
        if (gradient := weight.reduced(joined)) is not None:
            weight.copy = gradient.detach().reshape(-1).to(weight.values().device, torch.float32, copy=True)


def _handed_over(optimizer: Unwrapped) -> Iterator[tuple[Any, Tensor]]:
    """The weights whose masters the real optimizer is about to step, each with its part of their gradient."""
    masters = (p for group in optimizer.inner.param_groups for p in group["params"] if p.grad is not None)
    for master in masters:
        for weight in optimizer.weights:
            if weight.copy is not None and (gradient := weight.beside(master, master.grad)) is not None:
                yield weight, gradient


def _apart(tensor: Tensor, meant: Tensor, factor: float = 1.0) -> float:
    stride = len(meant) // SAMPLED | 1
    got, expected = tensor[::stride].to(meant).double() * factor, meant[::stride].double()
    return float((got - expected).norm() / expected.norm().clamp(min=torch.finfo(torch.float32).tiny))
