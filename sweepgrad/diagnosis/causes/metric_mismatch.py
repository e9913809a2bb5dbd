"""A metric differs from one process's at the same weights."""

import math
from collections.abc import Iterator

from sweepgrad.diagnosis import tolerances
from sweepgrad.diagnosis.evidence import Evidence
from sweepgrad.diagnosis.verdict import ANY, Cause, Finding
from sweepgrad.ledger import Evaluation, Gap, Printed


def find(evidence: Evidence) -> Iterator[Finding]:
    ranks, watched = evidence.cell.world_size, evidence.watched
    if evidence.evaluation:
        yield from _of_a_task(evidence.evaluation, ranks)
    if watched is None:
        return
    for found in watched.compared:
        if found.gap.score > 1:
            unless = ("effective_batch", "samples_dropped", "duplicated_samples", "uneven_window", "ranks_not_synced")
            yield _printed(watched.name, found.own, found.other, ranks, found.when, found.gap, unless)
    if (
        watched.pairs
        and watched.same_training_loss
        and all(_by_ranks(a.value, b.value, ranks) for a, b in watched.pairs)
    ):
        yield _printed(watched.name, *watched.pairs[-1], ranks, "with about the same training loss", None, ANY)


def _by_ranks(own: float, other: float, ranks: int) -> bool:
    return ranks > 1 and bool(own) and any(math.isclose(own * f, other, rel_tol=0.2) for f in (ranks, 1 / ranks))


def _printed(
    name: str, own: Printed, other: Printed, ranks: int, when: str, gap: Gap | None, unless: tuple[str, ...]
) -> Finding:
    text, fix = f"{when}, the script prints {name} {own.value:g} and its twin {other.value:g}", ""
    if _by_ranks(own.value, other.value, ranks):
        text += f": a factor of about {ranks}, which is the number of ranks"
        fix = "Take the sum and the count over the same ranks: all-reduce both before dividing."
    elif ranks == 1:
        fix = "Weigh each micro-batch by its count, and undo any division by the number of micro-batches, for logging."
    return Finding(text, own.step, own.site, fix, gap, unless)


def _of_a_task(evaluation: Evaluation, ranks: int) -> Iterator[Finding]:
    wrong = [
        (name, reported, exact)
        for name, exact in evaluation.exact.items()
        if math.isfinite(exact)
        and not math.isclose(
            reported := evaluation.reported.get(name, math.nan), exact, rel_tol=tolerances.METRIC, abs_tol=1e-9
        )
    ]
    if not wrong:
        return
    shown, (_, own, exact) = wrong[:2], wrong[0]
    text = "before the first update, the cell reports " + " and ".join(f"{n} {own:.6g}" for n, own, _ in shown)
    text += f"; one process gets {' and '.join(f'{exact:.6g}' for _, _, exact in shown)} from the same weights"
    if ranks > 1 and math.isclose(own * ranks, exact, rel_tol=0.15):
        text += f", about {ranks} times as much, which is the number of ranks"
    own_state = "Task.metrics must remember nothing from one call to the next: reset its metric objects in each."
    fix = own_state if ranks == 1 else f"{CAUSE.fix} In a task, metrics=gathered does that, but {own_state}"
    yield Finding(text, 0, fix=fix, gap=Gap(abs(own - exact) / (abs(exact) or abs(own)), tolerances.METRIC))


CAUSE = Cause(
    id="metric_mismatch",
    kind="bug",
    check="metrics",
    symptom="Accuracy is 1/N of one GPU's, or a little off.",
    meaning=__doc__,
    fix="Add up hits and counts over all ranks before dividing, and leave out the sampler's repeats (Accelerate: "
    "gather_for_metrics).",
    find=find,
    changes_the_gradient=False,
)
