"""Whether a resumed run that began alike also goes on alike. This finds state that no tensor holds, such as a counter.

Updates are compared only while both runs' weights have the same bits, so that no rounding can have grown.
"""

from dataclasses import dataclass, replace

import numpy as np

from sweepgrad.diagnosis.evidence.compare import Compared, Tensors, compare, look_again
from sweepgrad.diagnosis.evidence.resume import examples
from sweepgrad.diagnosis.evidence.resume.pairs import RankPair, side_by_side, tensors_of
from sweepgrad.diagnosis.evidence.resume.runs import Resume
from sweepgrad.diagnosis.tolerances import EPSILONS_OF_A_SUM, ROUNDING, ROUNDING_OF_A_WEIGHT
from sweepgrad.ledger.resumes import Moment, Subject

GRADIENT = "the gradient"


@dataclass(frozen=True)
class GoingOn:
    compared: int  # moments that agreed
    by_chance: bool = False  # The next one had other random numbers.
    rank: int = 0
    subject: Subject | None = None  # of the first gap: UPDATE for the gradient, WEIGHTS for their move
    gap: Compared | None = None


def follow(resume: Resume) -> GoingOn:
    clean = min(map(examples.untouched_by_chance, resume.pairs))
    last = min(len(pair.moments) for pair in resume.pairs)
    for place in range(clean):
        for pair in resume.pairs:
            for subject in (Subject.UPDATE, Subject.WEIGHTS, Subject.BUFFERS, Subject.COPIES):
                found = _compare(pair, place, subject)
                if found and found.out:
                    return GoingOn(place, False, pair.rank, subject, _settled(found, resume, pair.rank, place, subject))
        if place + 1 < last and not all(_same_weights(*pair.moments[place + 1]) for pair in resume.pairs):
            return GoingOn(place + 1)
    return GoingOn(clean, by_chance=clean < last)


def _settled(found: Compared, resume: Resume, rank: int, place: int, subject: Subject) -> Compared:
    """A second resumed run shows whether the gap comes from a source of chance that was not seen."""
    if not resume.pairs_again:
        return replace(found, outcome="open")
    if place >= len(resume.pairs_again[rank].moments) or not (
        again := _compare(resume.pairs_again[rank], place, subject)
    ):
        return replace(found, outcome="blind")
    return look_again([found], {found.step: again})[0]


def _compare(pair: RankPair, place: int, subject: Subject) -> Compared | None:
    got, meant = pair.moments[place]
    if len(got.gradient) != len(meant.gradient) or not len(meant.gradient):
        return None
    if subject == Subject.UPDATE:
        tensors = Tensors([GRADIENT], [len(meant.gradient)], len(meant.gradient))
        limit = max(ROUNDING, EPSILONS_OF_A_SUM * meant.epsilon)
        return compare(meant.step, got.gradient, meant.gradient, tensors, limit)
    if place + 1 == len(pair.moments) or not np.array_equal(got.gradient, meant.gradient, equal_nan=True):
        return None  # Adam makes a whole step of a gradient that is only rounding.
    own, other = (moment.tensors.get(subject, {}) for moment in pair.moments[place + 1])
    names = [name for name in other if name in own]
    if subject == Subject.WEIGHTS:
        return _moves(
            pair, place, [name for name in names if name in got.tensors[subject].keys() & meant.tensors[subject]]
        )
    if subject == Subject.COPIES:
        # A state_dict that is still in a variable follows the copy in the run that saved it, and not in the other.
        agreeing = {other[name].tobytes() for name in names if np.array_equal(own[name], other[name])}
        idle = set(pair.moments[place + 1][1].idle)
        names = [name for name in names if name not in idle and other[name].tobytes() not in agreeing]
    return side_by_side(meant.step, own, other, names)


def _moves(pair: RankPair, place: int, names: list[str]) -> Compared | None:
    if not names:
        return None
    own, other, own_next, other_next = (
        np.concatenate([moment.tensors[Subject.WEIGHTS][name] for name in names])
        for moment in (*pair.moments[place], *pair.moments[place + 1])
    )
    tensors = tensors_of(names, len(own))
    noise = ROUNDING_OF_A_WEIGHT * tensors.lengths(other)
    return compare(pair.meant[place].step, own_next - own, other_next - other, tensors, ROUNDING, noise)


def _same_weights(got: Moment, meant: Moment) -> bool:
    own, other = got.tensors[Subject.WEIGHTS], meant.tensors[Subject.WEIGHTS]
    return all(np.array_equal(own[name], sketch, equal_nan=True) for name, sketch in other.items() if name in own)
