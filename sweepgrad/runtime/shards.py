"""Tensors that may be DTensors or ZeRO 3's parameters, of which each rank holds a part."""

from torch import Tensor


def local(tensor: Tensor) -> Tensor:
    """This rank's part. To read a DTensor as a whole would start a collective."""
    return getattr(tensor, "_local_tensor", getattr(tensor, "ds_tensor", tensor))


def gathered(tensor: Tensor) -> Tensor:
    """The whole. Every rank must call it."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
