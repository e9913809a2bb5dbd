"""A metric differs from one process's at the same weights."""

from collections.abc import Iterator
from dataclasses import replace

from sweepgrad.diagnosis import wording
from sweepgrad.diagnosis.checks.metrics import OtherMetric, is_off_by
from sweepgrad.diagnosis.evidence import Course, Evidence
from sweepgrad.diagnosis.findings import ANY, OTHER_EPOCHS, Cause, Finding, as_measured

UPSTREAM = ("effective_batch", *OTHER_EPOCHS, "ranks_not_synced")
OWN_STATE = "Task.metrics must remember nothing from one call to the next: reset its metric objects in each."


def _explain(evidence: Evidence, metric: OtherMetric) -> Iterator[Finding]:
    meaning, fix = _of_a_script(evidence.main, metric) if evidence.main else _of_a_task(evidence, metric)
    fix = "" if evidence.against and not meaning else fix
    unless = () if evidence.main is None else UPSTREAM if metric.gap else ANY
    yield replace(as_measured(metric, fix, unless), evidence=metric.text + meaning)


def _of_a_script(course: Course, metric: OtherMetric) -> tuple[str, str]:
    """By the factor between the two, if it means anything."""
    ranks, window = course.updates[0].ranks, course.window
    scales = {update.loss_scale for update in course.updates}
    if scale := next((scale for scale in sorted(scales) if is_off_by(scale, metric.own, metric.meant)), None):
        fix = "Log the loss from before scaler.scale(), and give the scaled one only to backward()."
        return f": a factor of about {scale:,.0f}, which is the loss scale", fix
    fixes = {
        wording.RANKS: "Take the sum and the count over the same ranks: all-reduce both before dividing.",
        wording.MICRO_BATCHES: "Undo the division by the number of micro-batches, or count them all, for logging.",
    }
    amounts = {wording.RANKS: ranks, wording.MICRO_BATCHES: window}
    if found := [name for name, amount in amounts.items() if is_off_by(amount, metric.own, metric.meant)]:
        meaning = f": a factor of about {amounts[found[0]]}, which is {' and also '.join(found)}"
        return meaning, " Or: ".join(fixes[name] for name in found)
    return "", "" if ranks > 1 else "Compute it from all the examples together, and not from each micro-batch alone."


def _of_a_task(evidence: Evidence, metric: OtherMetric) -> tuple[str, str]:
    ranks = evidence.cell.world_size
    if ranks == 1:
        return "", OWN_STATE
    fix = f"{CAUSE.fix} In a task, metrics=gathered does that, but {OWN_STATE}"
    if metric.own < metric.meant and is_off_by(ranks, metric.own, metric.meant):
        return f", about {ranks} times as much, which is the number of ranks", fix
    return "", fix


CAUSE = Cause(
    id="metric_mismatch",
    kind="bug",
    check="metrics",
    symptom="Accuracy is 1/N of one GPU's, or a little off.",
    meaning=__doc__,
    fix="Compute it once, from all ranks' examples together and without the sampler's repeats (Accelerate: "
    "gather_for_metrics). Ranks' own figures can be combined only if the metric is a plain mean.",
    explains={OtherMetric: _explain},
    changes_the_gradient=False,
    fix_against="Compute it from the same examples and in the same way as the other command, over all ranks.",
)
