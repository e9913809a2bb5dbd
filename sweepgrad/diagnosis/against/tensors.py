"""Do both commands train the same parameters, from the same first values or from another draw of them?"""

import math
from collections.abc import Iterator, Sequence

from sweepgrad.diagnosis import tolerances, wording
from sweepgrad.diagnosis.against import aligned
from sweepgrad.diagnosis.against.aspect import OtherTensors, both
from sweepgrad.diagnosis.against.gather import unmatched
from sweepgrad.diagnosis.answers import Aspect, Remark, Side
from sweepgrad.diagnosis.checks.parameters import Spread, spreads_apart
from sweepgrad.diagnosis.evidence import Evidence
from sweepgrad.ledger import Gap, Ledger, Model, Role, Seen
from sweepgrad.ledger.against import Inventory, Listed

TRAINED, FIRST_WEIGHTS = "trained parameters", "first weights"
THERE = "{own}, and in the other command {other}"


def aspects(evidence: Evidence) -> Iterator[Aspect]:
    pairs = aligned.pairs_of(evidence.exact, evidence.replays.get(Role.TWIN))
    if pairs is None:  # The gradient check says why.
        yield Aspect(TRAINED, *both("not compared"), "unknown")
        return
    if pairs:
        yield _first_weights(evidence)
    yield _trained(evidence, pairs)


def matched(evidence: Evidence) -> list[tuple[str, str]]:
    """The names of the parameters that stand for each other."""
    pairs = aligned.pairs_of(evidence.exact, evidence.replays.get(Role.TWIN)) or []
    return [(own.name, other.name) for own, other in pairs if own.kind != "buffer"]


def _first_weights(evidence: Evidence) -> Aspect:
    own, other = (evidence.replays[role].of(Inventory)[0] for role in (Role.EXACT, Role.TWIN))
    found, drawn = [], any(one.drawn for one in own.tensors)
    for pair in other.pairs:
        one, its = own.tensors[pair.own], other.tensors[pair.other]
        if pair.distance <= tolerances.SAME_FIRST_VALUES or (
            one.kind == "buffer" and not _may_matter(evidence, one, its)
        ):
            continue
        gap = Gap(pair.distance, tolerances.SAME_FIRST_VALUES, one.name)
        if one.drawn and its.drawn:
            gap = spreads_apart(Spread.of([one.moments]), Spread.of([its.moments]), one.name)
        if gap.score > 1:
            found.append((gap, one, its))
    if not found:
        return Aspect(FIRST_WEIGHTS, *both("drawn alike" if drawn else "the same"), "agrees")
    found.sort(key=lambda triple: -math.prod(triple[1].shape) * min(1.0, triple[0].error) ** 2)
    gap, one, its = found[0]
    more = f"; {wording.listed([one.name for _, one, _ in found[1:]])} too" if found[1:] else ""
    sides = Side(_first_values(one) + more, one.site), Side(_first_values(its), its.site)
    return Aspect(FIRST_WEIGHTS, *sides, "differs", OtherTensors, gap=gap, sentence=THERE)


def _may_matter(evidence: Evidence, own: Listed, other: Listed) -> bool:
    """Two buffers of one shape may be anything, and one may be kept in another form in each."""
    return own.name.rpartition(".")[2] == other.name.rpartition(".")[2] and bool(evidence.differing)


def _first_values(tensor: Listed) -> str:
    spread = Spread.of([tensor.moments])
    if tensor.moments[0] and spread.deviation <= tolerances.ROUNDING * abs(spread.mean) and not tensor.drawn:
        return f"{tensor.name} is set to {spread.mean:.4g}"
    return f"{tensor.name} is {'drawn' if tensor.drawn else 'loaded or computed'}, with {spread}"


def _trained(evidence: Evidence, pairs: aligned.Pairs) -> Aspect:
    assert evidence.reference is not None
    runs = evidence.cell, evidence.reference
    learning = [_learning(run) for run in runs]
    alone = [
        [one for one in some if one.name in own]
        for some, own in zip(unmatched(evidence.replays), learning, strict=True)
    ]
    sites = [next((fact.site for fact in run.facts(Seen.OPTIMIZER)), None) for run in runs]
    if unlike := [pair for pair in pairs if _learns_alone(pair, learning, 0) or _learns_alone(pair, learning, 1)]:
        unlike = [pair for pair in unlike if pair[0].kind == unlike[0][0].kind]
        sides = [Side(_state_of([pair[side] for pair in unlike]), sites[side]) for side in (0, 1)]
        return Aspect(TRAINED, sides[0], sides[1], "differs", OtherTensors, sentence=THERE)
    sides = [
        Side(_count(run, own), own[0].site if own else site) for run, own, site in zip(runs, alone, sites, strict=True)
    ]
    if _numbers(alone[0]) != _numbers(alone[1]):
        return Aspect(TRAINED, sides[0], sides[1], "differs", OtherTensors)
    if doubt := _doubt(evidence, alone):
        return Aspect(TRAINED, sides[0], sides[1], "unknown", doubt=doubt)
    return Aspect(TRAINED, sides[0], sides[1], "agrees")


def _learning(run: Ledger) -> set[str]:
    """The names of the parameters that got a gradient."""
    ranks = next(iter(run.across(Model)), ())
    return {name for model in ranks for name, reached in zip(model.names, model.reached, strict=True) if reached}


def _learns_alone(pair: tuple[Listed, Listed], learning: list[set[str]], side: int) -> bool:
    return pair[side].name in learning[side] and pair[side].kind == "trained" != pair[1 - side].kind


def _state_of(tensors: Sequence[Listed]) -> str:
    names = [tensor.name for tensor in tensors]
    return f"{wording.listed(names)} {wording.is_or_are(names)} {'' if tensors[0].kind == 'trained' else 'not '}trained"


def _numbers(tensors: Sequence[Listed]) -> int:
    return sum(math.prod(tensor.shape) for tensor in tensors)


def _shapes(tensors: Sequence[Listed]) -> str:
    return wording.listed([f"{tensor.name} {tensor.shape}" for tensor in tensors])


def _count(run: Ledger, without_a_match: Sequence[Listed]) -> str:
    shapes = next((model.shapes for model in run.of(Model)), [])
    text = f"{sum(map(math.prod, shapes)):,} in {len(shapes)} tensors"
    return f"{text}, with no match for {_shapes(without_a_match)}" if without_a_match else text


def _doubt(evidence: Evidence, trained: list[list[Listed]]) -> Remark | None:
    """One that has no match and does not learn matters only if the gradients are then apart."""
    left = (
        trained
        if any(trained) or not any(one.outcome == "blind" for one in evidence.comparisons)
        else unmatched(evidence.replays)
    )
    if any(left):
        places = zip(left, ("here", "in the other command"), strict=True)
        named = " or for ".join(f"{_shapes(some)} {where}" for some, where in places if some)
        text = f"No match was found for {named}. They may be the same weights, joined, split or transposed."
        return Remark("parameters_unmatched", f"{text} Give them the same shapes in both.")
    return _added_later(evidence)


def _added_later(evidence: Evidence) -> Remark | None:
    """Such as lazy layers, or a group that joins the optimizer later."""
    for role in (Role.EXACT, Role.TWIN):
        if evidence.replays[role].fact(Seen.NOT_LISTED):
            text = "Some parameters came into being, or to the optimizer, after the first forward, and have no match."
            return Remark("parameters_added_later", f"{text} Build the whole model and optimizer before it.")
    return None
