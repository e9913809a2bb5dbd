"""One judge for tasks and scripts. The checks decide; causes are asked afterwards, and only to explain."""

from dataclasses import replace

from sweepgrad.diagnosis import explain, notes, wording
from sweepgrad.diagnosis.against import checks as against
from sweepgrad.diagnosis.against import tensors
from sweepgrad.diagnosis.answers import Answer, Difference, Remark
from sweepgrad.diagnosis.checks import CHECKS, Check
from sweepgrad.diagnosis.evidence import Evidence
from sweepgrad.diagnosis.verdict import Verdict, worst_of


def judge(evidence: Evidence) -> Verdict:
    if not evidence.others:
        return _of_one(evidence)
    return _of_several({str(one.optimizer): _of_one(one) for one in (evidence, *evidence.others)})


def _of_one(evidence: Evidence) -> Verdict:
    checks, shared = against.AGAINST if evidence.against else CHECKS, against.shared_faults(evidence)
    answers = _with_a_reason({name: _ask(name, check, evidence, shared) for name, check in checks.items()})
    differences = [difference for answer in answers.values() for difference in answer.differences]
    precision_error = max((batch.gap.error for batch in evidence.precision.batches), default=None)
    verdict = Verdict(answers, explain.causes(evidence, differences), precision_error, list(notes.take(evidence)))
    if evidence.against is None:
        return verdict
    own = {type(found) for check in checks.values() for found in check.differences(evidence)} if shared else set()
    in_both = {type(found): found for found in reversed(shared) if type(found) in own}.values()
    remarks = [
        Remark("shared_fault", f"Both commands do this wrong: {one.text}{wording.at(one.site)}.") for one in in_both
    ]
    return replace(
        verdict, notes=verdict.notes + remarks, table=against.table(evidence), matched=tensors.matched(evidence)
    )


def _ask(name: str, check: Check, evidence: Evidence, shared: list[Difference]) -> Answer:
    if differences := [found for found in check.differences(evidence) if type(found) not in map(type, shared)]:
        first = min(differences, key=lambda difference: (difference.gap is None, difference.step))
        when = f"in update {first.step}" if first.step else "before the first update"
        return Answer("differs", when, first.gap, differences=differences)
    if doubt := evidence.obstacle or evidence.failed_runs.get(name):
        return Answer("unknown", doubts=[doubt])
    return check.otherwise(evidence)


def _with_a_reason(answers: dict[str, Answer]) -> dict[str, Answer]:
    """A check often leaves it to another to say why it is unknown. If none does, the first says that much."""
    unknown = [name for name, answer in answers.items() if answer.status == "unknown" and answer.required]
    if not unknown or any(answer.doubts or answer.differences for answer in answers.values()):
        return answers
    name = unknown[0]
    doubt = Remark("not_observed", f"The {name} check could not be made: nothing of it was recorded.", name)
    return answers | {name: replace(answers[name], doubts=[doubt])}


def _of_several(by_optimizer: dict[str, Verdict]) -> Verdict:
    verdicts = list(by_optimizer.values())
    answers = {check: worst_of([verdict.answers[check] for verdict in verdicts]) for check in CHECKS}
    errors = [verdict.precision_error for verdict in verdicts if verdict.precision_error is not None]
    remarks = {note.id + note.about: note for verdict in reversed(verdicts) for note in verdict.notes}
    text = f"Each optimizer was judged on its own: {wording.listed(list(by_optimizer), len(by_optimizer))}."
    return Verdict(
        answers,
        explain.merged({name: verdict.causes for name, verdict in by_optimizer.items()}),
        max(errors, default=None),
        [*remarks.values(), Remark("several_optimizers", text, about=text)],
        list({(one.name, one.own, one.other): one for verdict in verdicts for one in verdict.table}.values()),
        verdicts[0].matched,
    )
