"""From the same weights and gradient, the weights move otherwise: the clip, the optimizer, one of its settings, or a
change by hand.
"""

from collections.abc import Iterator

from sweepgrad.diagnosis import wording
from sweepgrad.diagnosis.against.aspect import FAULT_OF_THE_OTHER, MEND_THE_OTHER, OtherStep
from sweepgrad.diagnosis.causes.unexplained import REPLACED
from sweepgrad.diagnosis.checks.update import OtherClip, OtherMove, OtherNorm, OtherSetting, OtherThreshold
from sweepgrad.diagnosis.evidence import Evidence
from sweepgrad.diagnosis.evidence.comparison import Comparison
from sweepgrad.diagnosis.evidence.sketches import length
from sweepgrad.diagnosis.evidence.update import Update
from sweepgrad.diagnosis.findings import CLIPS, OTHER_EPOCHS, Cause, Finding, as_measured, each_named, plainly
from sweepgrad.ledger import Seen

SAME_CLIP = "Clip the same parameters, in the same way and at the same norm, in every layout."
WHOLE_NORM = "Take the norm of the whole gradient, with each element counted once: replicas hold the same ones."
SAME_GROUPS = (
    "Put each parameter into the same group in every layout. If groups go by name, mind that a wrapper such as DDP "
    "puts `module.` in front."
)
BY_HAND = "Let this change the weights once for each update, and by an amount that no layout changes."
OTHER_CLIP = (*CLIPS, "gradient_scale")


def _setting(evidence: Evidence, setting: OtherSetting) -> Iterator[Finding]:
    fix = f"Give the optimizer the same {setting.name} in every layout."
    if setting.of_some:
        fix += f" {SAME_GROUPS}"
    if setting.step > 1:
        fix = f"Let {setting.name} follow the number of updates, which no layout changes."
    yield as_measured(setting, fix, (*OTHER_EPOCHS, "lr_schedule") if setting.step > 1 else ())


def _move(evidence: Evidence, move: OtherMove) -> Iterator[Finding]:
    found, text = move.found, move.text
    if not isinstance(found, Comparison) or found.twin is None:
        fix = f"Take norms and means of the DTensor itself, not of its local part, and change it in place. {REPLACED}"
        yield as_measured(move, fix if evidence.cell.fact(Seen.BLOCKS) else "", ("write_lost", "ranks_not_synced"))
        return
    if found.factor:
        text = f"from the same weights and gradient, the weights' move is {wording.times(found.factor, found.update)}"
    site, fix = found.update.rows[0].site, ""
    if found.update.by_hand:
        site = evidence.site(Seen.WEIGHTS_CHANGED) or site
    elif _steps_agree(found.update, found.twin, length(found.got - found.expected)):
        text += "; the optimizer's own step is right, and the weights are changed outside it"
        site, fix = evidence.site(Seen.WEIGHTS_CHANGED) or site, BY_HAND
    elif not found.update.synced:
        fix = "The optimizer gets each rank's own gradient. Let it step with their mean, as one process would."
    elif found.update.rows[0].sharded:
        fix = "If the optimizer takes a norm or a mean of a parameter, let it take that of the whole, not of its shard."
    else:
        names = wording.listed([part.name for part in found.out])
        fix = f"See what the step does to {names} in this layout alone. A .grad of zeros moves a weight; None does not."
    own, meant = (run.fact(Seen.OPTIMIZER) for run in (evidence.cell, evidence.reference or evidence.cell))
    if own and meant and own.value != meant.value and fix != BY_HAND:
        fix = "Use the same optimizer in every layout."
        text, site = f"{text}; the optimizer is {own.value}, and the twin's {meant.value}", own.site
    # A script with no optimizer is not given the gradient, so any fault before the step shows here too.
    yield Finding(
        text,
        move.step,
        site,
        fix,
        move.gap,
        (*OTHER_EPOCHS, "parameters_differ", "lr_schedule"),
        inferred=found.update.by_hand,
    )


def _steps_agree(update: Update, twin: Update, gap: float) -> bool:
    """In that they account for less than half of the gap between the moves."""
    own, meant = update.rows[0], twin.rows[0]
    if own.stepped is None or meant.stepped is None:
        return False
    return length((own.stepped - own.weights) - (meant.stepped - meant.weights)) < gap / 2


AGAINST = {
    FAULT_OF_THE_OTHER: MEND_THE_OTHER,
    "clip": "Clip the same parameters as the other command does, in the same way and at the same norm.",
    "optimizer": "Use the other command's optimizer with its options, and change the weights by hand only as it does.",
}

CAUSE = Cause(
    id="update_differs",
    kind="bug",
    check="update",
    symptom="The gradient norm looks right, and the weights end larger, smaller or elsewhere.",
    meaning=__doc__,
    fix="Let the optimizer, its settings and whatever else changes the weights depend on the number of updates alone, "
    "and not on ranks or micro-batches.",
    explains={
        OtherStep: each_named(AGAINST),
        OtherThreshold: plainly(SAME_CLIP, OTHER_CLIP),
        OtherNorm: plainly(WHOLE_NORM, OTHER_CLIP),
        OtherClip: plainly(SAME_CLIP, OTHER_CLIP),
        OtherSetting: _setting,
        OtherMove: _move,
    },
    changes_the_gradient=False,
    fix_against="Give the optimizer the other command's settings, for the same parameters. Mind that defaults differ: "
    "weight_decay is 0.01 in torch's AdamW, and 0 in the Trainer.",
)
