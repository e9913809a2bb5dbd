"""A collate function that draws random numbers gives each batch other draws. These line a part up with the whole."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from sweepgrad.runtime.batches import digest, tensors_within
from sweepgrad.runtime.randomness import seed_all

Collate = Callable[[list[Any]], Any]
COMPANIONS = 5  # Mixup takes one or two of them, and may need an even batch. A statistic of the batch takes all.
SEEDS = 4  # that `is_random` tries, since a rare draw may change nothing in two batches


def is_random(collate: Collate, examples: list[Any]) -> bool:
    def once(seed: int) -> int:
        seed_all("collate", seed)
        return digest(tensors_within(collate(examples)))

    first = once(0)
    return any(once(seed) != first for seed in range(1, SEEDS))


def region(whole: Tensor, part: Tensor, rows: range) -> Tensor | None:
    """A view of the place in `whole` that holds `part`'s examples, less the padding that the longer batch added."""
    if whole.dim() != part.dim() or not part.dim() or len(part) != len(rows) or len(whole) < rows.stop:
        return None
    view = whole[rows.start : rows.stop]
    if any(own > room for own, room in zip(part.shape, view.shape, strict=True)):
        return None
    padded_right = view[tuple(slice(size) for size in part.shape)]
    padded_left = view[tuple(slice(room - size, None) for size, room in zip(part.shape, view.shape, strict=True))]
    return padded_left if _distance(padded_left, part) < _distance(padded_right, part) else padded_right


def rest_is_padding(rows: Tensor, place: Tensor) -> bool:
    """All that `rows` holds beyond its `region` is one value."""
    if not (extra := rows.numel() - place.numel()):
        return True
    values, counts = rows.unique(return_counts=True)
    return any(int((rows == value).sum() - (place == value).sum()) == extra for value in values[counts >= extra])


def paste(whole: Any, parts: Sequence[tuple[Any, range]]) -> bool:
    """Gives each part's rows of `whole` that part's values. False, with nothing changed, if they do not line up."""
    pairs = [
        (field, own, rows)
        for part, rows in parts
        for field, own in zip(tensors_within(whole), tensors_within(part), strict=False)
        if field.dim() and not (field.shape == own.shape and torch.equal(field, own.to(field)))
    ]
    places = [region(field, own, rows) for field, own, rows in pairs]
    for place, (field, _, rows) in zip(places, pairs, strict=True):
        if place is None or not rest_is_padding(field[rows.start : rows.stop], place):
            return False
    for place, (_, own, _) in zip(places, pairs, strict=True):
        cast(Tensor, place).copy_(own)
    return True


def _distance(tensor: Tensor, other: Tensor) -> float:
    other = other.to(tensor)
    return float((tensor - other).abs().sum() if tensor.is_floating_point() else (tensor != other).sum())


def _first_rows_differ(one: Tensor, other: Tensor) -> bool:
    """By more than the rounding of fp32."""
    if one.shape != other.shape or not one.is_floating_point():
        return False
    return not torch.allclose(one[0], other[0], rtol=1e-5, atol=1e-7, equal_nan=True)


def uses_the_batch(collate: Collate, examples: Sequence[Any]) -> bool:
    """Under one seed, does the first example come out otherwise whichever of its companions is exchanged?"""
    if len(examples) < COMPANIONS + 2:
        return False
    batch, spare = list(examples[: COMPANIONS + 1]), examples[COMPANIONS + 1]

    def fields(batch: list[Any]) -> list[Tensor]:
        seed_all("collate", 0)
        return [tensor for tensor in tensors_within(collate(batch)) if tensor.dim()]

    def changes_the_first(place: int) -> bool:
        pairs = zip(usual, fields([*batch[:place], spare, *batch[place + 1 :]]), strict=False)
        return any(len(one) == len(batch) and _first_rows_differ(one, other) for one, other in pairs)

    try:
        usual = fields(batch)
        repeats = digest(usual) == digest(fields(batch))
        return repeats and all(changes_the_first(place) for place in range(1, len(batch)))
    except Exception:  # It takes no batch of this size.
        return False
