"""Put a model back as it was, after a forward that was not part of its training."""

import torch
from torch import nn


class Snapshot:
    """Weights (a forward may renormalise them), buffers, and plain attributes such as counters."""

    def __init__(self, model: nn.Module) -> None:
        self.modules = [(module, dict(vars(module)), dict(module._buffers)) for module in model.modules()]
        self.tensors = [(t, t.detach().to("cpu", copy=True)) for t in (*model.parameters(), *model.buffers())]

    def restore(self) -> None:
        for module, attributes, buffers in self.modules:
            for live, saved in ((vars(module), attributes), (module._buffers, buffers)):
                live.clear()
                live.update(saved)
        with torch.no_grad():
            for tensor, value in self.tensors:
                if tensor.shape != value.shape:  # A buffer that grows, such as a cache.
                    tensor.resize_(value.shape)
                tensor.copy_(value)
                if tensor.is_leaf:
                    tensor.grad = None
