"""Facts about torch that the training step and the probes must agree on."""

import torch

CLIP_EPSILON = 1e-6  # clip_grad_norm_ adds this to the norm before it divides
DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}  # autocast's, for each value of amp


def out_of_memory(error: BaseException) -> bool:
    phrases = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(p in str(error).lower() for p in phrases)
