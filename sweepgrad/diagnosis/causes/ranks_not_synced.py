"""Ranks step with different gradients, or hold different weights."""

from collections.abc import Iterator
from dataclasses import replace

from sweepgrad.diagnosis import wording
from sweepgrad.diagnosis.checks.gradient import OffTheReplay
from sweepgrad.diagnosis.checks.ranks import NeverJoined, NeverReduced, NeverStepped, Parted
from sweepgrad.diagnosis.evidence import Evidence, chain
from sweepgrad.diagnosis.evidence.sketches import distance
from sweepgrad.diagnosis.evidence.update import Update, after_last_backward
from sweepgrad.diagnosis.findings import ANY, Cause, Finding, as_measured, plainly
from sweepgrad.ledger import Seen

JOIN = "Call init_process_group and wrap the model in DDP."
STEP = "Call the optimizer's step on every rank."
REDUCE = "Call set_requires_gradient_sync(True) before the last micro-batch of each update."
BROADCAST = "Broadcast rank 0's weights before training, as DDP does, or build the model under one seed."
AMONG_PEERS = (
    "If each rank computes with its own part of the input there, all-reduce that parameter's gradient, or split its "
    "module with SequenceParallel. If dropout comes before it, give those ranks one seed."
)
ALIKE = (
    "Whatever changes the weights, in the optimizer or outside it, must do the same on every rank. If it draws noise, "
    "give it a generator with one seed for all ranks."
)


def _parted(evidence: Evidence, parted: Parted) -> Iterator[Finding]:
    if parted.unsynced:
        yield replace(_other_gradients(evidence, parted.unsynced), gap=parted.gap)
    elif parted.at_the_start:
        yield as_measured(parted, BROADCAST)
    elif parted.among_peers:
        yield as_measured(parted, AMONG_PEERS)
    else:
        site = evidence.site(Seen.WEIGHTS_CHANGED) or parted.site
        yield replace(as_measured(parted, ALIKE, ("lr_schedule",) if evidence.main else ANY), site=site)


def _in_a_trial(evidence: Evidence, off: OffTheReplay) -> Iterator[Finding]:
    if not off.found.update.synced:
        yield _other_gradients(evidence, off.found.update)


def _other_gradients(evidence: Evidence, update: Update) -> Finding:
    text, last = f"the {update.ranks} ranks stepped with different gradients: ", update.backwards[0][-1:]
    site, fix = next((backward.site for backward in last), None), ""
    if update.edited and update.rows[0].syncs and not _unsynced_parameters(evidence):
        fix = "Let whatever changes .grad after the all-reduce do the same on every rank: noise needs one seed on all."
        return Finding(f"{text}each changed its own after the backwards", update.step, update.rows[0].site, fix)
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
    if evidence.main and any(backward.inside_no_sync for backward in last):
        fix = "Run the last micro-batch of each update outside no_sync()."
    elif evidence.main and evidence.uses("DDP"):
        fix = "Call the DDP wrapper itself, outside no_sync(), for the last micro-batch: not .module or a method of it."
    elif evidence.main:
        fix = "Wrap the model in DistributedDataParallel, or all-reduce every gradient before the step."
    return Finding(text + "no all-reduce of the gradient was seen", update.step, site, fix)


def _unsynced_parameters(evidence: Evidence) -> list[str]:
    """Empty if it is all of the only optimizer's, or if no replay showed it."""
    tensors = chain.tensors_of(evidence.exact)
    update = next((update for update in chain.fed_updates(evidence.exact).values() if not update.synced), None)
    if tensors is None or update is None:
        return []
    # A clip that follows scales all of a rank's gradient by that rank's own factor.
    first, *others = (next((c.before for c in after_last_backward(row)), row.gradient) for row in update.rows)
    names = [
        name
        for name, place in zip(tensors.names, tensors.places(first), strict=False)
        if any(distance(other[place], first[place]) > update.tolerance for other in others)
    ]
    return names if evidence.optimizer or len(names) < len(tensors.names) else []


CAUSE = Cause(
    id="ranks_not_synced",
    kind="bug",
    check="ranks",
    symptom="N GPUs learn like one with an N-th of the batch.",
    meaning=__doc__,
    fix="Run the last micro-batch's forward and backward through the DDP wrapper (not .module) and outside "
    "no_sync(), or all-reduce every gradient before the step.",
    explains={
        NeverJoined: plainly(JOIN),
        NeverStepped: plainly(STEP),
        NeverReduced: plainly(REDUCE),
        OffTheReplay: _in_a_trial,
        Parted: _parted,
    },
)
