"""Do buffers and copies of the model change as they do in one process?"""

from sweepgrad.diagnosis.evidence import Evidence
from sweepgrad.diagnosis.verdict import Answer, Remark
from sweepgrad.ledger import Held


def check(evidence: Evidence) -> Answer:
    if not evidence.courses:
        return Answer("does not apply", "for a task, it is part of the splitting check")
    if evidence.own_reference:
        return Answer("does not apply", "the script is its own reference")
    if evidence.state is None:
        text = "Buffers and averaged copies of the model: the twin did not follow the cell from its first update on."
        unjudged = [Remark("state_unseen", text)] if evidence.comparisons else []
        return Answer("unknown", unjudged=unjudged, required=False)
    unjudged = []
    if evidence.exact and any(held.sharded for held in evidence.exact.of(Held)):
        unjudged = [Remark("state_sharded", "Sharded weights that no optimizer steps, such as an averaged copy's.")]
    if not evidence.state:
        return Answer("agrees", "it holds no buffer and no whole copy of the model", unjudged=unjudged)
    worst = max((found.gap for found in evidence.state), key=lambda gap: gap.score)
    count = len({found.name for found in evidence.state})
    detail = f"{count} tensors beside the parameters"
    return Answer("agrees" if worst.score <= 1 else "differs", detail, worst, unjudged=unjudged)
