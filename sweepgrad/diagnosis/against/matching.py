"""Say which of two scripts' parameters and buffers stand for each other: by name, or else by order and shape."""

import difflib
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sweepgrad.ledger.against import Listed

Tensors = Mapping[int, Listed]  # by their places in an inventory, in the order that they are to be matched in


class Match(NamedTuple):
    own: int
    other: int


def match(own: Tensors, other: Tensors) -> list[Match]:
    """Parameters and buffers apart. Each tensor is in one match at most."""
    found: list[Match] = []
    for kinds in (("trained", "frozen"), ("buffer",)):
        ours, theirs = (_of_kinds(tensors, kinds) for tensors in (own, other))
        found += _by_name(ours, theirs) or _by_order(ours, theirs)
    return found


def in_order_of_use(tensors: Tensors, used: Sequence[int | None]) -> Tensors:
    """`used` is as in Listed, by place. What the loss was not computed from comes last."""

    def when(place: int) -> int:
        found = used[place] if place < len(used) else None
        return len(used) if found is None else found

    return {place: tensors[place] for place in sorted(tensors, key=when)}


def _of_kinds(tensors: Tensors, kinds: Sequence[str]) -> Tensors:
    return {place: tensor for place, tensor in tensors.items() if tensor.kind in kinds}


def _by_name(own: Tensors, other: Tensors) -> list[Match]:
    """Only if one side's names are all the other's too: in two nn.Sequential, `6.weight` may be two layers."""
    for ours, theirs in ((a, b) for a in _namings(own) for b in _namings(other)):
        if ours.keys() <= theirs.keys() or theirs.keys() <= ours.keys():
            places = [(ours[name], theirs[name]) for name in ours if name in theirs]
            return [Match(one, its) for one, its in places if own[one].shape == other[its].shape]
    return []


def _namings(tensors: Tensors) -> list[dict[str, int]]:
    """Places by name: as they are, and without the part that a wrapper has put in front of all."""
    names = [tensor.name for tensor in tensors.values()]
    if len(set(names)) < len(names):
        return []
    modules = [name.split(".")[:-2] for name in names]
    shared = len(list(itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*modules, strict=False))))
    return [
        {".".join(name.split(".")[cut:]): place for name, place in zip(names, tensors, strict=True)}
        for cut in range(shared + 1)
    ]


def _by_order(own: Tensors, other: Tensors) -> list[Match]:
    """Trained ones with trained ones and frozen with frozen, and then what is left of both."""
    found: list[Match] = []
    for kinds in (("trained",), ("frozen",), ("trained", "frozen", "buffer")):
        ours = [place for place in _of_kinds(own, kinds) if all(place != one.own for one in found)]
        theirs = [place for place in _of_kinds(other, kinds) if all(place != one.other for one in found)]
        found += _by_shapes({place: own[place] for place in ours}, {place: other[place] for place in theirs})
    return found


def _by_shapes(own: Tensors, other: Tensors) -> list[Match]:
    """Where both have as many of a shape, the first goes with the first. The others are lined up as in a diff."""
    ours, theirs = ([tuple(tensor.shape) for tensor in tensors.values()] for tensors in (own, other))
    places, its_places = list(own), list(other)
    blocks = difflib.SequenceMatcher(None, ours, theirs, autojunk=False).get_matching_blocks()
    pairs = [(block.a + n, block.b + n) for block in blocks for n in range(block.size)]
    for shape in {shape for shape in ours if ours.count(shape) == theirs.count(shape)}:
        pairs = [pair for pair in pairs if ours[pair[0]] != shape]
        pairs += zip(*([n for n, one in enumerate(side) if one == shape] for side in (ours, theirs)), strict=True)
    return [Match(places[one], its_places[its]) for one, its in sorted(pairs)]
