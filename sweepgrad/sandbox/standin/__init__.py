"""Stand in for the GPUs that a script was written for. docs/audit.md says what the script then sees."""

from collections.abc import Callable

from sweepgrad.sandbox.standin import amp, batch_norm, cuda, deepspeed, kernels, nccl, parallel, seeds, tensors
from sweepgrad.sandbox.standin.gpus import Gpus


def install(claimed: int, real: int, fact: Callable[..., None]) -> Gpus:
    """Shows the script `claimed` GPUs on a node that has `real` ones. With enough of them, it runs on them as it is."""
    gpus = Gpus(claimed, real, fact)
    if real > claimed:
        cuda.count_only(claimed)
    if real >= claimed:
        return gpus
    tensors.install(gpus)
    nccl.install(gpus)
    parallel.install(gpus)
    if real:
        cuda.share(gpus)
    else:
        cuda.pretend(gpus)
        tensors.install_for_cpus(gpus)
        seeds.install(gpus)
        amp.install(gpus)
        batch_norm.install(gpus)
        deepspeed.install(gpus)
        gpus.on_first_use.append(kernels.add)
    return gpus
