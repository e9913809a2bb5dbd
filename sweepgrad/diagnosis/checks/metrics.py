"""Are the metrics those that one process gets from the same weights?"""

from sweepgrad.diagnosis import wording
from sweepgrad.diagnosis.evidence import Evidence
from sweepgrad.diagnosis.verdict import Answer, unknown
from sweepgrad.ledger import Printed, Seen


def check(evidence: Evidence) -> Answer:
    if evidence.courses:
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
    watched = evidence.watched
    asked = any(run.facts(Seen.WATCH) or run.first(Printed) for run in (evidence.cell, *evidence.replays.values()))
    if not asked or evidence.own_reference:
        return Answer("does not apply", "no printed number is compared")
    if watched is None:
        return Answer("unknown")
    name = watched.name
    if any(found.own.step and found.own.value for found in watched.compared):
        worst = max((found.gap for found in watched.compared), key=lambda gap: gap.score)
        return Answer("agrees", f"{name}, at the same weights", worst)
    if watched.pairs:
        own, other = watched.pairs[-1]
        return unknown(
            "watch_not_comparable",
            f"{name} is {own.value:g} and the twin's {other.value:g}, but it could not be compared at the same weights "
            "and examples. Evaluate on fixed examples, draw random numbers only from torch, and watch a number that is "
            "not zero at the start.",
            about=name,
        )
    why = f"the script printed no `{name}: NUMBER` or `{name}=NUMBER`"
    if watched.printed:
        why = "the script and its twin did not print it after the same updates. Watch one that ends an epoch."
    elif evidence.cell.facts(Seen.ENDED):
        why += ". Check the name."
    else:
        why += " before it was stopped. Raise steps, or check the name."
    return unknown("watch_not_printed", f"watch={name} could not be compared: {why}", about=f"{name} {why}")
