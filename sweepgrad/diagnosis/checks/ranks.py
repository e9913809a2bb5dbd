"""Do all ranks step with one gradient?"""

from sweepgrad.diagnosis.evidence import Evidence
from sweepgrad.diagnosis.evidence.sketches import distance
from sweepgrad.diagnosis.verdict import Answer
from sweepgrad.ledger import Gap


def check(evidence: Evidence) -> Answer:
    if evidence.cell.world_size == 1:
        return Answer("does not apply", "there is one")
    updates = [update for update in evidence.followed if update.finite]
    if not updates:
        return Answer("unknown")
    gaps = [Gap(distance(row.gradient, u.rows[0].gradient), u.tolerance) for u in updates for row in u.rows[1:]]
    worst = max(gaps, key=lambda gap: gap.score)
    return Answer("agrees" if worst.score <= 1 else "differs", "the gradient on each rank", worst)
