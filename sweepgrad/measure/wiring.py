"""Where the recorder meets torch. The wrappers stay for the life of the process, and are idle unless it is active."""

import functools
import sys
import traceback
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from sweepgrad.measure.patching import wrap
from sweepgrad.measure.recorder import Call, Recorder

_parents: list[type | None] = []  # optimizers whose step is wrapped


def _if_active(method: Call) -> Call:
    def around(original: Call, *args: Any, **kwargs: Any) -> Any:
        return (
            original(*args, **kwargs) if Recorder.active is None else method(Recorder.active, original, *args, **kwargs)
        )

    return around


def _register_comm_hook(original: Call, ddp: DistributedDataParallel, state: Any, hook: Call) -> Any:
    @functools.wraps(hook)
    def watched(state: Any, bucket: Any) -> Any:
        return _if_active(Recorder.communication_hook)(hook, state, bucket)

    return original(ddp, state, watched)


def _before_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if Recorder.active is None:
        return None
    return Recorder.active.optimizer_step(optimizer, args, kwargs, _inside_another_step())


def _after_step(*_: Any) -> None:
    if Recorder.active is not None and not _inside_another_step():
        Recorder.active.optimizer_stepped()


def _inside_another_step() -> bool:
    wrapper = sys._getframe(2)  # torch's, which all optimizers share, and which calls their hooks
    return any(frame.f_code is wrapper.f_code for frame, _ in traceback.walk_stack(wrapper.f_back))


def _inherited_step(self: Recorder, original: Call, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = self.optimizer_step(args[0], args, kwargs, handed_on=True) or (args, kwargs)
    return original(*args, **kwargs)


def watch_inherited_step(kind: type) -> None:
    """torch's hook runs before a subclass's step, and so misses what that does before it calls its parent's."""
    own = (parent for parent in kind.__mro__ if parent.__module__.startswith("torch.optim") and "step" in vars(parent))
    parent = next(own, None)
    if parent not in (None, torch.optim.Optimizer, *_parents) and not hasattr(vars(parent)["step"], "hooked"):
        _parents.append(parent)
        wrap(parent, "step", _if_active(_inherited_step))


@functools.cache
def install() -> None:
    """Must run before a model's communication hook is registered."""
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
    from torch.nn.utils import clip_grad

    for owner, name, method in (
        (torch.autograd, "backward", Recorder.backward),
        (DistributedDataParallel, "forward", Recorder.ddp_forward),
        # clip_grad_norm_ calls the first of these however it was imported; Accelerate calls the second.
        (clip_grad, "_clip_grads_with_norm_", Recorder.clip_norm),
        (torch.nn.utils, "clip_grads_with_norm_", Recorder.clip_norm),
        (FullyShardedDataParallel, "clip_grad_norm_", Recorder.clip_norm_of_shards),
        (clip_grad, "clip_grad_value_", Recorder.clip_value),
        (torch.nn.utils, "clip_grad_value_", Recorder.clip_value),
        (dist, "all_reduce", Recorder.all_reduce),
        (torch.optim.Optimizer, "zero_grad", Recorder.clear),
        (torch.nn.Module, "zero_grad", Recorder.clear),
        (torch.amp.GradScaler, "scale", Recorder.scale),
        (torch.amp.GradScaler, "unscale_", Recorder.unscale),
        (ShardedGradScaler, "scale", Recorder.scale),
        (ShardedGradScaler, "unscale_", Recorder.unscale),
        (torch.amp.GradScaler, "step", Recorder.scaler_step),
    ):
        wrap(owner, name, _if_active(method))
    wrap(DistributedDataParallel, "register_comm_hook", _register_comm_hook)
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
