"""The numbers in an optimizer's parameter groups."""

from typing import Any

from torch import Tensor


def settings_of(optimizer: Any) -> list[dict[str, float]]:
    """Without the learning rate and what schedulers note about it. Whole numbers but 0 are left out too: an optimizer
    may keep its rank or a count there, and those that matter show in how the weights move.
    """
    return [_numbers(group) for group in optimizer.param_groups]


def _numbers(group: dict[str, Any]) -> dict[str, float]:
    values: dict[str, Any] = {}
    for key, value in group.items():
        if isinstance(value, tuple | list) and key != "params":
            values |= {f"{key}[{place}]": item for place, item in enumerate(value)}
        elif str(key).rpartition("_")[2] != "lr":
            values[str(key)] = value
    return {key: float(value) for key, value in values.items() if _is_a_real_number(value)}


def _is_a_real_number(value: Any) -> bool:
    if type(value) is int:
        return value == 0
    return isinstance(value, float) or (type(value) is Tensor and value.dim() == 0 and value.is_floating_point())
