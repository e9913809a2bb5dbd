"""DeepSpeed on CPUs, without the extensions that it would compile in every run."""

import os
import sys
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from sweepgrad.measure.importing import when_imported
from sweepgrad.measure.patching import wrap
from sweepgrad.sandbox.standin.gpus import Gpus
from sweepgrad.sandbox.standin.views import show_the_truth_to


def install(gpus: Gpus) -> None:
    os.environ["DS_ACCELERATOR"] = "cpu"
    when_imported("deepspeed", lambda deepspeed: _without_extensions(deepspeed, gpus))


def _without_extensions(deepspeed: ModuleType, gpus: Gpus) -> None:
    show_the_truth_to(deepspeed)
    accelerator, builders = deepspeed.get_accelerator(), deepspeed.ops.op_builder
    wrap(sys.modules["deepspeed.comm.torch"], "build_shm_op", lambda _: gpus.use())
    wrap(type(accelerator), "is_fp16_supported", lambda *_: True)
    wrap(type(accelerator), "device_count", lambda *_: gpus.claimed)
    builders.FusedAdamBuilder.load = lambda *_, **__: SimpleNamespace(multi_tensor_adam=_fused_adam)
    builders.CPUAdamBuilder.load = lambda *_, **__: OffloadedAdam()


def _fused_adam(chunk: int, flag: Tensor, tensors: list[list[Tensor]], *numbers: Any) -> None:
    lr, beta1, beta2, eps, step, decoupled, corrects, decay = numbers
    for gradient, weight, *moments in zip(*tensors, strict=True):
        _adam(decoupled, step, lr, beta1, beta2, eps, decay, corrects, weight, gradient, *moments)


class OffloadedAdam:
    """The extension's functions, for one optimizer."""

    def create_adam(self, number: int, *settings: Any) -> None:
        self.decoupled = settings[5]

    def adam_update(self, number: int, *arguments: Any) -> None:
        _adam(self.decoupled, *arguments)

    def destroy_adam(self, number: int) -> None:
        """It holds nothing."""

    def adam_copy_supported(self) -> bool:
        return False

    adam_grad_scale_supported = adam_copy_supported


@torch.no_grad()
def _adam(decoupled: bool, step: int, *arguments: Any) -> None:
    """In fp32 whatever the tensors' type, as the kernels are."""
    lr, beta1, beta2, eps, decay, corrects, weight, gradient, mean, square = arguments
    values = weight.float()
    gradient = gradient.float() if decoupled else gradient.float() + decay * values
    first = beta1 * mean.float() + (1 - beta1) * gradient
    second = beta2 * square.float() + (1 - beta2) * gradient * gradient
    mean.copy_(first)
    square.copy_(second)
    if corrects:
        first, second = first / (1 - beta1**step), second / (1 - beta2**step)
    weight.copy_(values - lr * (first / (second.sqrt() + eps) + (decay * values if decoupled else 0)))
