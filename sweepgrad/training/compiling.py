"""torch.compile for a task's loss and the model inside it, and what compiling has cost."""

from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.utils import counters, cumulative_time_spent_ns


def lacks_a_compiler(device: torch.device) -> bool:
    from torch._inductor import cpp_builder, exc

    try:
        return device.type == "cpu" and not cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler:
        return True


def compile(loss: Callable[..., Any]) -> Callable[..., Any]:
    torch.compiler.reset()  # An earlier cell's graphs would count against the limit on recompiling.
    # Inductor's own dropout draws other masks than eager code, which could then not be held against it.
    torch._inductor.config.fallback_random = True
    torch._inductor.config.compile_threads = 1  # A pool of workers would still be starting while updates are timed.
    return torch.compile(lambda model, batch: loss(model, batch))


def attempts() -> int:
    """To compile something, in this process so far. A task's own calls of torch.compile count too."""
    return counters["frames"]["total"]


def graphs() -> int:
    return counters["stats"]["unique_graphs"]


def seconds() -> float:
    return sum(cumulative_time_spent_ns.get(f"entire_{part}_compile", 0) for part in ("frame", "backward")) / 1e9
