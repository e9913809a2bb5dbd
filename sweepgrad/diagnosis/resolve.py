"""From the checks' answers and the causes' findings to one verdict. Only this file knows that a cause hides another."""

from dataclasses import replace

from sweepgrad.diagnosis import wording
from sweepgrad.diagnosis.causes import CAUSES, unexplained
from sweepgrad.diagnosis.evidence import Evidence
from sweepgrad.diagnosis.verdict import ANY, Answer, Cause, Finding, Named, Remark, Verdict
from sweepgrad.ledger import Gap, Seen

Found = tuple[Cause, Finding]
WORDS = ("differs", "inconclusive", "equivalent")  # the worst first
STATUSES = ("differs", "unknown", "agrees", "does not apply")


def resolve(evidence: Evidence, answers: dict[str, Answer], findings: list[Found], notes: list[Remark]) -> Verdict:
    standing = _standing(findings)
    for name, answer in answers.items():
        if answer.status == "differs" and not standing:
            standing = [(unexplained.CAUSE, Finding(f"the {name} check differs: {answer.detail}", 1, gap=answer.gap))]
    for cause, finding in reversed(standing):
        if answers[cause.check].status != "differs":
            own = finding.gap or (_gap(evidence, cause, finding) if cause.check == "gradient" else None)
            answers = answers | {cause.check: replace(answers[cause.check], status="differs", gap=own, detail="")}
    named = [_named(evidence, cause, finding) for cause, finding in standing]
    error = max((batch.gap.error for batch in evidence.precision.batches), default=None)
    if standing:
        gaps = (_gap(evidence, cause, finding) for cause, finding in standing)
        return Verdict("differs", named, answers, next(filter(None, gaps), None), error, notes)
    if unknown := [answer for answer in answers.values() if answer.status == "unknown" and answer.required]:
        if not any(answer.doubts for answer in unknown):
            name = next(name for name, answer in answers.items() if answer is unknown[0])
            doubt = Remark("not_observed", f"The {name} check could not be made: nothing of it was recorded.", name)
            answers = answers | {name: replace(unknown[0], doubts=[doubt])}
        return Verdict("inconclusive", [], answers, next((a.gap for a in unknown if a.gap), None), error, notes)
    return Verdict("equivalent", [], answers, answers["gradient"].gap, error, notes)


def merge(each: list[tuple[str, Verdict]]) -> Verdict:
    """One verdict from those of a script's optimizers, by name. Each check gives its worst answer."""
    verdicts = [verdict for _, verdict in each]
    worst = min(verdicts, key=lambda verdict: (WORDS.index(verdict.word), -verdict.gap.score if verdict.gap else 0))
    causes = []
    for cause in CAUSES:
        found = [(name, named) for name, verdict in each for named in verdict.causes if named.id == cause.id]
        for name, named in found[:1]:
            causes.append(
                named if len(found) == len(each) else replace(named, evidence=f"for {name}, {named.evidence}")
            )
    answers = {}
    for check in worst.answers:
        every = [verdict.answers[check] for verdict in verdicts]
        answers[check] = replace(
            min(
                every, key=lambda one: (STATUSES.index(one.status), not one.required, -one.gap.score if one.gap else 0)
            ),
            doubts=[doubt for one in every for doubt in one.doubts],
            unjudged=[remark for one in every for remark in one.unjudged],
        )
    notes = {note.id + note.about: note for verdict in reversed(verdicts) for note in verdict.notes}
    text = f"Each optimizer was judged on its own: {wording.listed([name for name, _ in each], len(each))}."
    return replace(
        worst,
        causes=causes,
        answers=answers,
        precision_error=max((v.precision_error for v in verdicts if v.precision_error is not None), default=None),
        notes=[*notes.values(), Remark("several_optimizers", text, about=text)],
    )


def _standing(findings: list[Found]) -> list[Found]:
    """The first finding of each cause that nothing explains away, upstream first.

    What was seen directly is weighed first, then what was inferred, and last what stands only if nothing else does.
    """
    kept: dict[str, Found] = {}
    for cause, finding in sorted(findings, key=lambda found: (found[1].unless == ANY, found[1].inferred)):
        seen = {other.id for other, sighting in findings if not (sighting.inferred or sighting.unless)} | kept.keys()
        earlier = any(other.changes_the_gradient and sighting.step <= finding.step for other, sighting in kept.values())
        hidden = bool(kept) if finding.unless == ANY else bool(seen & set(finding.unless))
        if not (hidden or (finding.inferred and earlier)):
            kept.setdefault(cause.id, (cause, finding))
    return [kept[cause.id] for cause in CAUSES if cause.id in kept]


def _gap(evidence: Evidence, cause: Cause, finding: Finding) -> Gap | None:
    """The comparison in which this cause shows. One that it passed must not be shown beside it."""
    if finding.gap or not cause.changes_the_gradient:
        return finding.gap
    return next((found.gap for found in evidence.differing if found.update.step >= finding.step), None)


def _named(evidence: Evidence, cause: Cause, finding: Finding) -> Named:
    texts = dict(
        fact.value for ledger in (evidence.cell, *evidence.replays.values()) for fact in ledger.facts(Seen.LINE)
    )
    sites = finding.site.split(" > ") if finding.site else []
    text = finding.evidence + (evidence.clip_rate if cause.id.startswith("clip_") else "")
    return Named(
        cause.id,
        cause.kind,
        f"{text} ({sites[0]})" if sites else text,
        finding.fix or cause.fix,
        finding.step,
        next(iter(sites), None),
        [(site, texts[site]) for site in sites if texts.get(site)],
    )
