"""Are the metrics those that one process gets from the same weights?"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from sweepgrad.diagnosis import tolerances, wording
from sweepgrad.diagnosis.answers import Answer, Difference, unknown
from sweepgrad.diagnosis.evidence import Evidence
from sweepgrad.diagnosis.evidence.printed import Watched
from sweepgrad.ledger import Evaluation, Gap, Printed, Seen

ABOUT = 0.2  # Two runs on other examples, with the same training loss, have metrics this close.
NO_METRIC = 1e-9


@dataclass(frozen=True, kw_only=True)
class OtherMetric(Difference):
    own: float
    meant: float


def differences(evidence: Evidence) -> Iterator[Difference]:
    if evidence.evaluation:
        yield from _in_the_first_evaluation(evidence.evaluation)
    for watched in evidence.watched:
        yield from _in_a_watched_number(evidence, watched)


def _in_a_watched_number(evidence: Evidence, watched: Watched) -> Iterator[Difference]:
    if found := next((found for found in watched.compared if found.gap.score > 1), None):
        yield _printed(evidence, watched.name, found.own, found.other, found.when, found.gap)
    elif watched.pairs and watched.same_training_loss:
        ranks = evidence.cell.world_size
        if all(is_off_by(ranks, own.value, other.value) for own, other in watched.pairs):
            yield _printed(evidence, watched.name, *watched.pairs[-1], "with about the same training loss", None)


def is_off_by(factor: float, own: float, meant: float) -> bool:
    """Either way, and roughly."""
    return factor > 1 and bool(own) and any(math.isclose(own * f, meant, rel_tol=ABOUT) for f in (factor, 1 / factor))


def _printed(evidence: Evidence, name: str, own: Printed, other: Printed, when: str, gap: Gap | None) -> Difference:
    text = f"{when}, the script prints {name} {own.value:g} and {evidence.twin} {other.value:g}"
    return OtherMetric(text, own.step, own.site, gap, own=own.value, meant=other.value)


def _in_the_first_evaluation(evaluation: Evaluation) -> Iterator[Difference]:
    wrong = []
    for name, exact in evaluation.exact.items():
        own = evaluation.reported.get(name, math.nan)
        if math.isfinite(exact) and not math.isclose(own, exact, rel_tol=tolerances.METRIC, abs_tol=NO_METRIC):
            wrong.append((name, own, exact))
    if wrong:
        shown, (_, own, exact) = wrong[:2], wrong[0]
        text = "before the first update, the cell reports " + " and ".join(f"{n} {own:.6g}" for n, own, _ in shown)
        text += f"; one process gets {' and '.join(f'{exact:.6g}' for _, _, exact in shown)} from the same weights"
        gap = Gap(abs(own - exact) / (abs(exact) or abs(own)), tolerances.METRIC)
        yield OtherMetric(text, 0, gap=gap, own=own, meant=exact)


def otherwise(evidence: Evidence) -> Answer:
    if evidence.main:
        return _of_a_script(evidence)
    if evidence.evaluation:
        return Answer("agrees", f"{wording.listed(list(evidence.evaluation.exact))}, before the first update")
    if not (evidence.batches and evidence.batches.evaluated):
        return Answer("does not apply", "there are no held-out examples")
    if evidence.cell.facts(Seen.COLLECTIVES):
        return Answer("does not apply", "every rank evaluates all held-out examples")
    if evidence.cell.facts(Seen.GATHERED_METRICS):
        return unknown(
            "metrics_need_reference",
            "The metrics talk to other ranks, and no reference with this batch and these weights ran to compare them "
            "with. Let Task.metrics return the means of its own batch: sweepgrad gathers them.",
        )
    if not evidence.comparisons:
        return Answer("unknown")
    return unknown("metrics_unseen", "The first evaluation was not recorded. Run the cell again in a new folder.")


def _of_a_script(evidence: Evidence) -> Answer:
    asked = any(run.facts(Seen.WATCH) or run.first(Printed) for run in evidence.runs)
    if not asked or evidence.own_reference:
        return Answer("does not apply", "no printed number is compared")
    answers = [_of_a_watched_number(evidence, watched) for watched in evidence.watched]
    if not answers or any(answer.status == "unknown" for answer in answers):
        return Answer("unknown", doubts=[doubt for answer in answers for doubt in answer.doubts])
    worst = max((answer.gap for answer in answers if answer.gap), key=lambda gap: gap.score)
    return Answer("agrees", f"{wording.listed([one.name for one in evidence.watched])}, at the same weights", worst)


def _of_a_watched_number(evidence: Evidence, watched: Watched) -> Answer:
    name = watched.name
    if any(found.own.step and found.own.value for found in watched.compared):
        return Answer("agrees", gap=max((found.gap for found in watched.compared), key=lambda gap: gap.score))
    if watched.pairs:
        own, other = watched.pairs[-1]
        return unknown(
            "watch_not_comparable",
            f"{name} is {own.value:g} and {evidence.twin}'s {other.value:g}, but it could not be compared at "
            "the same weights and examples. Evaluate on fixed examples, draw random numbers only from torch, "
            "and watch a number that is not zero at the start.",
            about=name,
        )
    why = f"the script logged no {name}, and printed no `{name}: NUMBER` or `{name}=NUMBER`"
    if watched.printed:
        why = f"the script and {evidence.twin} did not print it after the same updates. Watch one that ends an epoch."
    elif evidence.cell.facts(Seen.ENDED):
        why += ". Check the name."
    else:
        why += " before it was stopped. Raise steps, or check the name."
    return unknown("watch_not_printed", f"watch={name} could not be compared: {why}", about=f"{name} {why}")
