"""SyncBatchNorm for CPU tensors, which torch's refuses."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import distributed_c10d as c10d

from sweepgrad.measure.patching import wrap
from sweepgrad.sandbox.standin.gpus import Gpus


def install(gpus: Gpus) -> None:
    def allow() -> None:
        wrap(nn.SyncBatchNorm, "forward", _forward)
        wrap(nn.parallel.DistributedDataParallel, "_passing_sync_batchnorm_handle", lambda *_: None)

    gpus.on_first_use.append(allow)


class SumOverRanks(torch.autograd.Function):
    """Every rank's loss depends on the sum, so its gradient is summed too."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, group: Any) -> Tensor:
        context.group, total = group, tensor.clone(memory_format=torch.contiguous_format)
        c10d.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return SumOverRanks.apply(gradient, context.group), None


def _forward(original: Callable[..., Any], layer: Any, input: Tensor) -> Any:
    if not (layer.training and c10d.is_initialized()):
        return original(layer, input)
    layer._check_input_dim(input)
    if c10d.get_world_size(layer.process_group) == 1:
        return nn.modules.batchnorm._BatchNorm.forward(layer, input)
    wide, axes = input.double(), [0, *range(2, input.dim())]
    count = wide.new_full((input.shape[1],), input.numel() // input.shape[1])
    sums = SumOverRanks.apply(torch.stack([wide.sum(axes), (wide * wide).sum(axes), count]), layer.process_group)
    count = sums[2].detach()
    mean = sums[0] / count
    variance = (sums[1] / count - mean * mean).clamp(min=0)
    if layer.track_running_stats:
        with torch.no_grad():
            layer.num_batches_tracked.add_(1)
            share = 1 / int(layer.num_batches_tracked) if layer.momentum is None else layer.momentum
            layer.running_mean.lerp_(mean.to(layer.running_mean), share)
            layer.running_var.lerp_((variance * count / (count - 1)).to(layer.running_var), share)
    shape = [-1] + [1] * (input.dim() - 2)
    result = (wide - mean.view(shape)) * (variance + layer.eps).rsqrt().view(shape)
    if layer.weight is not None:
        result = result * layer.weight.view(shape)
    if layer.bias is not None:
        result = result + layer.bias.view(shape)
    return result.to(input.dtype)
