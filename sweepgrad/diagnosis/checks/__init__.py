"""The questions that a verdict rests on. `equivalent` needs each to agree or not to apply.

A check says whether its subject was observed and compared. A cause that belongs to it turns its answer into `differs`.
"""

from sweepgrad.diagnosis.checks import examples, gradient, metrics, precision, ranks, schedule, splitting, state, step

CHECKS = {
    "gradient": gradient.check,
    "splitting": splitting.check,
    "precision": precision.check,
    "examples": examples.check,
    "ranks": ranks.check,
    "step": step.check,
    "state": state.check,
    "schedule": schedule.check,
    "metrics": metrics.check,
}
