"""Ranks step with different gradients, or hold different weights."""

from collections.abc import Iterator

import numpy as np

from sweepgrad.diagnosis import tolerances, wording
from sweepgrad.diagnosis.evidence import Course, Evidence, gradients, state
from sweepgrad.diagnosis.evidence.sketches import distance
from sweepgrad.diagnosis.evidence.update import Update, after_last_backward
from sweepgrad.diagnosis.verdict import ANY, Cause, Finding
from sweepgrad.ledger import Batches, Gap, Ledger, Parameters, Row, Seen


def find(evidence: Evidence) -> Iterator[Finding]:
    if evidence.never_joined:
        text = f"the script never joined a process group, so its {evidence.cell.world_size} ranks each trained alone"
        fix = "Call init_process_group and wrap the model in DDP."
        yield Finding(text, 1, fix=fix)
    yield from _never_stepped(evidence.cell)
    for update, _ in evidence.flows:
        if update.never_reduced:
            text = "no backward reduced its gradient to the shards, so the optimizer got none"
            fix = "Call set_requires_gradient_sync(True) before the last micro-batch of each update."
            yield Finding(text, update.step, update.backward_site, fix)
            break
        if not update.synced:
            yield _other_gradients(evidence, update)
            break
    yield from _parted_in_a_task(evidence.cell)
    for course in () if state.changed_before_the_step(evidence.replays) else evidence.courses:
        yield from _other_weights(course)


def _parted_in_a_task(cell: Ledger) -> Iterator[Finding]:
    """Whatever did it, and in whichever update."""
    last, batches = [fact.value for fact in cell.facts(Seen.LAST_WEIGHTS)], cell.first(Batches)
    gap = Gap(max((distance(own, last[0]) for own in last), default=0.0), tolerances.SAME_WEIGHTS)
    if batches and gap.score > 1:
        text = f"after update {batches.updates}, the ranks' weights were {wording.share(gap.error)} apart"
        fix = (
            "Whatever changes the weights, in the optimizer or in the forward, must do the same on every rank. Draw "
            "its noise from a generator with one seed for all ranks."
        )
        yield Finding(text, batches.updates, fix=fix, gap=gap, unless=ANY)


def _never_stepped(cell: Ledger) -> Iterator[Finding]:
    """A rank whose weights changed all the same may have been sent them."""
    steps = next(filter(None, (cell.of(Row, rank) for rank in range(cell.world_size))), [])
    moved = len(steps) > 1 and not np.array_equal(steps[0].weights, steps[-1].weights)
    for rank, entries in enumerate(cell.ranks if moved else ()):
        for backwards, changed in (fact.value for fact in Ledger([entries]).facts(Seen.NEVER_STEPPED)):
            if not changed:
                text = f"rank {rank} never stepped in {backwards} backwards, so it kept its first weights"
                yield Finding(text, 1, steps[0].site, "Call the optimizer's step on every rank.")


def _other_gradients(evidence: Evidence, update: Update) -> Finding:
    text, last = f"the {update.ranks} ranks stepped with different gradients: ", update.backwards[0][-1:]
    site, fix = next((backward.site for backward in last), None), ""
    if update.rows[0].syncs:
        names = _unsynced_parameters(evidence)
        text += f"the all-reduce left out {wording.listed(names) or 'a part of the gradient'}"
        if names and evidence.uses("DDP"):
            fix = (
                "DDP syncs only the parameters that were inside it and required a gradient when it was built. Wrap the "
                "model anew after unfreezing or adding any, or freeze them only after wrapping."
            )
        elif names:
            fix = "All-reduce the gradients of these parameters too, after the last backward."
        return Finding(text, update.step, site, fix)
    if evidence.courses and any(backward.inside_no_sync for backward in last):
        fix = "Run the last micro-batch of each update outside no_sync()."
    elif evidence.courses and evidence.uses("DDP"):
        fix = "Call the DDP wrapper itself, outside no_sync(), for the last micro-batch: not .module or a method of it."
    elif evidence.courses:
        fix = "Wrap the model in DistributedDataParallel, or all-reduce every gradient before the step."
    return Finding(text + "no all-reduce of the gradient was seen", update.step, site, fix)


def _unsynced_parameters(evidence: Evidence) -> list[str]:
    """Empty if it is all of the only optimizer's, or if no replay showed it."""
    parameters = evidence.exact.first(Parameters) if evidence.exact else None
    for update in gradients.by_source(evidence.exact).values():
        if parameters and not update.synced:
            # A clip that follows scales all of a rank's gradient by that rank's own factor.
            first, *others = (next((c.before for c in after_last_backward(row)), row.gradient) for row in update.rows)
            names = [
                name
                for name, place in zip(parameters.names, gradients.places(parameters, first), strict=False)
                if any(distance(other[place], first[place]) > update.tolerance for other in others)
            ]
            return names if evidence.optimizer or len(names) < len(parameters.names) else []
    return []


def _other_weights(course: Course) -> Iterator[Finding]:
    for update in course.updates:
        first = update.rows[0]
        if any(row.lr != first.lr for row in update.rows):
            return  # lr_schedule explains what follows.
        if max(distance(row.weights, first.weights) for row in update.rows) > tolerances.SAME_WEIGHTS:
            if update.step == 1:
                fix = "Broadcast rank 0's weights before training, as DDP does, or build the model under one seed."
                yield Finding("the ranks started from different weights", 1, fix=fix)
            else:
                text = f"the ranks' weights had parted by update {update.step}, though their gradients were the same"
                fix = "Whatever changes the weights besides the optimizer must do the same on every rank."
                yield Finding(text, update.step, first.site, fix)
            return


CAUSE = Cause(
    id="ranks_not_synced",
    kind="bug",
    check="ranks",
    symptom="N GPUs learn like one with an N-th of the batch.",
    meaning=__doc__,
    fix="Run the last micro-batch's forward and backward through the DDP wrapper (not .module) and outside "
    "no_sync(), or all-reduce every gradient before the step.",
    find=find,
)
