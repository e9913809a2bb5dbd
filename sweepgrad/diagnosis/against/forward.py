"""From the same weights and examples, do both commands compute the same? If not, where do they first part?"""

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from sweepgrad.diagnosis import tolerances, wording
from sweepgrad.diagnosis.against import chance
from sweepgrad.diagnosis.against.aspect import OtherForward, apart
from sweepgrad.diagnosis.answers import Aspect, Side
from sweepgrad.diagnosis.evidence import Evidence
from sweepgrad.diagnosis.evidence.comparison import Comparison
from sweepgrad.diagnosis.evidence.sketches import distance
from sweepgrad.diagnosis.evidence.update import Update
from sweepgrad.ledger import Gap, Ledger, Role, Seen
from sweepgrad.ledger.against import FirstForward, Layer

FORWARD, LOSS = "forward", "loss"
SAME_LOSS = 1e-4  # relative


def aspects(evidence: Evidence) -> Iterator[Aspect]:
    runs = [evidence.replays.get(role) for role in (Role.EXACT, Role.TWIN)]
    yield from chance.aspects(evidence)
    found = next(iter(evidence.differing or evidence.comparisons), None)
    if found and found.twin and found.outcome in ("agrees", "differs"):
        parting = first_parting(runs[0], runs[1]) if found.outcome == "differs" and found.step == 1 else None
        yield _parted(*parting) if parting else _loss(found, found.twin)
    yield _precision(evidence)


def first_parting(exact: Ledger | None, fed: Ledger | None) -> tuple[Layer, Layer, Gap] | None:
    """In the order of the cell's forward. A module that is called several times is paired call by call."""
    own, other = (run.first(FirstForward) if run else None for run in (exact, fed))
    if own is None or other is None:
        return None
    waiting: dict[tuple[int, bool], list[Layer]] = defaultdict(list)
    for layer in other.layers:
        waiting[layer.tensor, layer.is_input].append(layer)
    for layer in own.layers:
        if calls := waiting[layer.tensor, layer.is_input]:
            its = calls.pop(0)
            rows = (layer.sketches, its.sketches) if layer.shape == its.shape else (layer.heads, its.heads)
            values = [np.concatenate(some[: min(map(len, rows))]) for some in rows]
            if values[0].shape == values[1].shape and (error := distance(*values)) > tolerances.SAME_VALUES:
                return layer, its, Gap(error, tolerances.SAME_VALUES)
    return None


def _parted(own: Layer, other: Layer, gap: Gap) -> Aspect:
    sides = Side(f"{own.place} is {wording.share(gap.error)} off", own.site), Side(other.place, other.site)
    sentence = "from the same weights and examples, all agrees until {own}; in the other command that is {other}"
    return Aspect(FORWARD, *sides, "differs", OtherForward, gap=gap, sentence=sentence)


def _loss(found: Comparison, other: Update) -> Aspect:
    """Where the gradient's gap has an exact account, such as a factor, that is the finding."""
    own, its = (Side(f"{_loss_of(update):.4g}", _site_of_the_loss(update)) for update in (found.update, other))
    if found.outcome == "agrees" or math.isclose(_loss_of(found.update), _loss_of(other), rel_tol=SAME_LOSS):
        return Aspect(LOSS, own, its, "agrees")
    texts = apart(_loss_of(found.update), _loss_of(other))
    sides = Side(texts[0], own.site), Side(texts[1], its.site)
    sentence = "from the same weights and examples, the loss is {own}, and the other command's {other}"
    kind = None if found.factor is not None or found.shares else OtherForward
    return Aspect(LOSS, *sides, "differs", kind, found.step, found.gap, sentence=sentence)


def _loss_of(update: Update) -> float:
    return sum(backward.loss or 0.0 for rank in update.backwards for backward in rank) / update.ranks


def _site_of_the_loss(update: Update) -> str | None:
    return next((term.site for term in update.backwards[0][0].terms), update.backward_site)


def _precision(evidence: Evidence) -> Aspect:
    """Another precision is no difference in itself. The precision check holds this command's against fp32."""
    assert evidence.against is not None
    own, other = (Side(run.precision.used or "", run.site(Seen.AUTOCAST)) for run in (evidence, evidence.against.other))
    return Aspect("precision", own, other, "agrees" if own.value == other.value else "does not apply")
