"""The quiet run: a short second run of a script, in which any two layouts of it must give the same gradient.

It is seeded and in fp32, every shuffle gives the same order, other random numbers are replaced by constants, and the
learning rate is 0.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from sweepgrad.recorder.patching import wrap
from sweepgrad.runtime import randomness

Call = Callable[..., Any]


class Quiet:
    def __init__(self) -> None:
        randomness.seed_all(0)
        torch.backends.cudnn.allow_tf32 = False
        wrap(torch.autocast, "__enter__", _without_autocast)
        wrap(torch, "randperm", _one_order)
        self.still = randomness.FrozenRandomness()
        self._begun = False

    def begin(self) -> None:
        """At the first batch or forward: the model and the data, which need real randomness, exist by then."""
        if not self._begun:
            self._begun = True
            self.still.__enter__()

    def meet(self, optimizer: torch.optim.Optimizer) -> None:
        """Some frameworks cast a model's inputs themselves, besides turning autocast on."""
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        self.still.keep_fp32 = all(p.dtype not in randomness.HALF for p in parameters)

    def hold_weights(self, optimizer: torch.optim.Optimizer) -> None:
        for group in optimizer.param_groups:
            if group.get("lr") is not None:
                group["lr"] = group["lr"] * 0


def _without_autocast(original: Call, context: torch.autocast) -> Any:
    context._enabled = False
    return original(context)


def _one_order(original: Call, *args: Any, **kwargs: Any) -> torch.Tensor:
    """A RandomSampler in one process and a DistributedSampler in several then give the same updates."""
    size = args[0] if args else kwargs["n"]
    order = torch.from_numpy(np.random.default_rng(0).permutation(int(size)))
    order = order.to(device=kwargs.get("device"), dtype=kwargs.get("dtype") or torch.int64)
    return order if kwargs.get("out") is None else kwargs["out"].resize_(len(order)).copy_(order)
