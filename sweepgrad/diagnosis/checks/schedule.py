"""Is the learning rate the reference's, update by update?"""

from sweepgrad.diagnosis.evidence import Evidence
from sweepgrad.diagnosis.verdict import Answer, Remark
from sweepgrad.ledger import Seen


def check(evidence: Evidence) -> Answer:
    if evidence.own_reference:
        return Answer("does not apply", "the script is its own reference")
    if not evidence.courses:
        if evidence.batches is None or evidence.reference_batches is None:
            # A task's schedule is sweepgrad's own, and the examples check tells of a missing reference.
            return Answer("unknown", required=False)
        return Answer("agrees", f"in {min(len(evidence.batches.lr), len(evidence.reference_batches.lr))} updates")
    main = evidence.courses[0]
    if not main.twin_updates:
        return Answer("unknown")
    if not main.updates[0].rows[0].lr:
        text = "The schedule: the optimizer has no learning rate to compare."
        return Answer("unknown", unjudged=[Remark("no_learning_rate", text)], required=False)
    if main.ledger.facts(Seen.SCHEDULE_FOLLOWS_A_METRIC):
        text = "The schedule after the first update: it follows a metric."
        return Answer("agrees", "in the first update", unjudged=[Remark("schedule_follows_a_metric", text)])
    return Answer("agrees", f"in {min(len(main.updates), len(main.twin_updates))} updates")
