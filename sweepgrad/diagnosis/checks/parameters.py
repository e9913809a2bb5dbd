"""Are the same parameters trained as in the reference, and do they start alike?"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from sweepgrad.diagnosis import tolerances, wording
from sweepgrad.diagnosis.answers import OWN_REFERENCE, Answer, Difference, Remark, blind_spot
from sweepgrad.diagnosis.evidence import Evidence
from sweepgrad.ledger import Gap, Ledger, Model, Peer, Seen, Steps

MOST_SAMPLE = 4096  # More are not taken to say more, since a few large ones may make up most of it.


class OtherParameters(Difference):
    """In number, shape, tying, or in which of them are trained."""


class OtherFirstWeights(Difference):
    """By more than another draw would explain."""


def differences(evidence: Evidence) -> Iterator[Difference]:
    if evidence.obstacle or evidence.reference is None:
        return
    own, meant = (_model(run) for run in (evidence.cell, evidence.reference))
    if own is None or meant is None:
        return
    site = evidence.site(Seen.OPTIMIZER)
    if _train_the_same(own, meant):
        yield from _other_first_weights(evidence.cell, evidence.reference, _other_names(own, meant))
    else:
        texts = [*_missing(own, meant, "here", "in one process"), *_missing(meant, own, "in one process", "here")]
        yield OtherParameters("; ".join([*texts, *_reshaped(own, meant)]), 1, site)


def otherwise(evidence: Evidence) -> Answer:
    if evidence.own_reference or evidence.reference is evidence.cell:
        return OWN_REFERENCE if evidence.main else Answer("does not apply", "it is the reference")
    if evidence.reference is None:  # The gradient or the examples check tells of that.
        return Answer("unknown", required=False)
    own, meant = (_model(run) for run in (evidence.cell, evidence.reference))
    if own is None or meant is None:
        return blind_spot(
            "parameters_unseen", "Whether the reference trains the same parameters: it did not list them."
        )
    renamed = [f"{name} is {other} there" for name, other in _other_names(own, meant).items()]
    text = (
        f"Parameters have other names in one process, and were matched by order and shape: {wording.listed(renamed)}."
    )
    return Answer("agrees", f"{len(own.names)} tensors", unjudged=[Remark("renamed", text)] if renamed else [])


def _model(ledger: Ledger) -> Model | None:
    """A task's parameters are listed with its optimizer's steps."""
    if steps := ledger.first(Steps):
        return Model(steps.names, [[size] for size in steps.sizes], [], [], {}, [], [])
    return ledger.first(Model)


def _train_the_same(own: Model, meant: Model) -> bool:
    """A wrapper may change every name. So a name counts only if the other model has it too."""
    if Counter(map(tuple, own.shapes)) != Counter(map(tuple, meant.shapes)):
        return False
    retied = any(meant.tied.get(name, first) != first and first in meant.names for name, first in own.tied.items())
    return not (retied or _idle(own).intersection(meant.names) or _idle(meant).intersection(own.names))


def _other_names(own: Model, meant: Model) -> dict[str, str]:
    pairs = zip(own.names, meant.names, strict=True)
    return {name: other for name, other in pairs if name not in meant.names and other not in own.names}


def _idle(model: Model) -> set[str]:
    return {*model.frozen, *model.not_stepped}.difference(model.names)


def _missing(has: Model, lacks: Model, where: str, elsewhere: str) -> Iterator[str]:
    groups: dict[str, list[str]] = {}
    for name in has.names:
        if name not in lacks.names:
            groups.setdefault(_what_it_is(name, lacks), []).append(name)
    for what, names in groups.items():
        yield f"{wording.listed(names)} {wording.is_or_are(names)} trained {where}, and {elsewhere} {what}"
    for name, first in has.tied.items():
        if where == "here" and lacks.tied.get(name, first) != first:
            yield f"{name} is tied to {first} {where}, and {elsewhere} to {lacks.tied[name]}"


def _what_it_is(name: str, model: Model) -> str:
    if name in model.tied:
        return f"tied to {model.tied[name]}"
    if name in model.frozen:
        return "frozen"
    return "held by no optimizer" if name in model.not_stepped else "missing"


def _reshaped(own: Model, meant: Model) -> Iterator[str]:
    shapes = dict(zip(meant.names, meant.shapes, strict=True))
    names = [name for name, shape in zip(own.names, own.shapes, strict=True) if shapes.get(name, shape) != shape]
    if names:
        shape = own.shapes[own.names.index(names[0])]
        more = f", and {wording.listed(names[1:])} {wording.is_or_are(names[1:])} of another too" if names[1:] else ""
        yield f"{names[0]} has the shape {shape} here and {shapes[names[0]]} in one process{more}"


@dataclass(frozen=True)
class Spread:
    count: float
    mean: float
    deviation: float

    @classmethod
    def of(cls, ranks: list[list[float]]) -> "Spread":
        """From each rank's moments."""
        count, total, squares = (sum(column) for column in zip(*ranks, strict=True))
        mean = total / (count or 1)
        return cls(max(moments[0] for moments in ranks), mean, math.sqrt(abs(squares / (count or 1) - mean * mean)))

    def __str__(self) -> str:
        return f"a mean of {self.mean:.3g} and a spread of {self.deviation:.3g}"

    @property
    def size(self) -> float:
        return math.hypot(self.mean, self.deviation)


def _other_first_weights(cell: Ledger, reference: Ledger, renamed: dict[str, str]) -> Iterator[Difference]:
    own, theirs = _first_values(cell), _first_values(reference)
    meant = {name: theirs[renamed.get(name, name)] for name in own if renamed.get(name, name) in theirs}
    gaps = {name: spreads_apart(own[name], meant[name], name) for name in meant}
    names = sorted((name for name, gap in gaps.items() if gap.score > 1), key=lambda name: -gaps[name].score)
    if names:
        text = f"{names[0]} starts with {own[names[0]]}, and in one process with {meant[names[0]]}"
        text += f"; {wording.listed(names[1:])} {wording.is_or_are(names[1:])} off too" if names[1:] else ""
        yield OtherFirstWeights(text, 1, gap=gaps[names[0]])


def _first_values(ledger: Ledger) -> dict[str, Spread]:
    """Of parameters and buffers, by name. Shards and copies alike add up."""
    by_name: dict[str, list[list[float]]] = defaultdict(list)
    peers = (peer for rank in range(ledger.world_size) for peer in ledger.of(Peer, rank))
    for model in (*next(iter(ledger.across(Model)), ()), *(own for peer in peers for own in peer.of(Model)[:1])):
        for name, moments in (*zip(model.names, model.moments, strict=True), *model.buffers.items()):
            by_name[name].append(moments)
    return {name: found for name, ranks in by_name.items() if (found := Spread.of(ranks)).count}


def spreads_apart(own: Spread, meant: Spread, name: str) -> Gap:
    size, count = max(own.size, meant.size), min(own.count, meant.count, MOST_SAMPLE)
    if not math.isfinite(meant.size) or not (size and count):  # A mask may hold infinities.
        return Gap(0.0, tolerances.FIRST_WEIGHTS, name)
    if not math.isfinite(own.size) or (not own.size and count > 1):  # No draw gives that, and to_empty() may.
        return Gap(1.0, tolerances.FIRST_WEIGHTS, name)
    by_chance = tolerances.STANDARD_ERRORS * (own.deviation + meant.deviation) / 2 / math.sqrt(count)
    error = max(abs(own.mean - meant.mean) / math.sqrt(2), abs(own.deviation - meant.deviation))
    return Gap(
        error / size if count >= tolerances.LEAST_SAMPLE else 0.0, tolerances.FIRST_WEIGHTS + by_chance / size, name
    )
