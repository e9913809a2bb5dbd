"""The checks of a script that is held against another command. Each adds its lines of the table to the usual one."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from sweepgrad.diagnosis import wording
from sweepgrad.diagnosis.against import data, forward, rates, stepping, tensors
from sweepgrad.diagnosis.against.aspect import (
    FAULT_OF_THE_OTHER,
    OtherExamples,
    OtherStep,
    Unlike,
    as_a_difference,
    side_by_side,
)
from sweepgrad.diagnosis.answers import Answer, Aspect, Difference, Remark, Side
from sweepgrad.diagnosis.checks import (
    CHECKS,
    Check,
    examples,
    gradient,
    metrics,
    precision,
    ranks,
    schedule,
    state,
    step,
    update,
)
from sweepgrad.diagnosis.evidence import Evidence, samples
from sweepgrad.ledger import Held, Role, Seen

Differences = Callable[[Evidence], Iterable[Difference]]


@dataclass(frozen=True)
class WithAspects:
    aspects: Callable[[Evidence], Iterable[Aspect]]
    usual_differences: Differences = lambda evidence: ()
    usual_answer: Callable[[Evidence], Answer] | None = None

    def differences(self, evidence: Evidence) -> Iterator[Difference]:
        yield from filter(None, map(as_a_difference, self.aspects(evidence)))
        yield from self.usual_differences(evidence)

    def otherwise(self, evidence: Evidence) -> Answer:
        aspects = list(self.aspects(evidence))
        doubts = [aspect.doubt for aspect in aspects if aspect.doubt and aspect.answer == "unknown"]
        unjudged = [aspect.doubt for aspect in aspects if aspect.doubt and aspect.answer != "unknown"]
        names = [aspect.name for aspect in aspects if aspect.answer == "agrees"]
        usual = (
            self.usual_answer(evidence) if self.usual_answer else Answer("agrees", wording.listed(names, len(names)))
        )
        if any(aspect.answer == "unknown" for aspect in aspects):
            return Answer("unknown", doubts=doubts + usual.doubts)
        return replace(usual, unjudged=usual.unjudged + unjudged)


def _faults_of_the_other(evidence: Evidence, own: Differences, check: Check, kind: type[Unlike]) -> Iterator[Aspect]:
    """Those that feeding it hides, and that this command does not have."""
    assert evidence.against is not None
    kinds = set(map(type, own(evidence)))
    if found := next((one for one in check.differences(evidence.against.other) if type(one) not in kinds), None):
        sides = Side("no such fault"), Side(found.text, found.site)
        sentence = "only the other command has this fault: {other}"
        yield Aspect(FAULT_OF_THE_OTHER, *sides, "differs", kind, found.step, sentence=sentence)


def _with_the_others_faults(check: Check) -> WithAspects:
    aspects = partial(_faults_of_the_other, own=check.differences, check=check, kind=OtherStep)
    return WithAspects(aspects, check.differences, check.otherwise)


def _of_the_examples(evidence: Evidence) -> Iterator[Aspect]:
    yield from data.aspects(evidence)
    yield from _faults_of_the_other(evidence, _own_faults_with_examples, examples, OtherExamples)


def _own_faults_with_examples(evidence: Evidence) -> Iterable[Difference]:
    return examples.differences(replace(evidence, other_batch=None))


def _examples_seen(evidence: Evidence) -> Answer:
    runs = side_by_side(evidence)
    if all(len(samples.epochs(run.updates, 0)) > 1 or run.ledger.fact(Seen.ENDED) for run in runs):
        from_loaders = all(samples.epochs(run.updates, 0) for run in runs)
        return Answer("agrees", "their values, order and number" if from_loaders else "their values and number")
    text = "The end of an epoch and the next one's order: it was not reached, or no DataLoader fed the model."
    return Answer("agrees", "their values and number", unjudged=[Remark("stopped_in_first_epoch", text)])


def _gradient(evidence: Evidence) -> Answer:
    """Where weights or inputs could not be handed over, another check has the reason."""
    others = (*tensors.aspects(evidence), *data.aspects(evidence))
    answer = gradient.otherwise(evidence)
    if evidence.against and evidence.against.by_chance:
        answer = replace(answer, unjudged=[one for one in answer.unjudged if one.id != "updates_left_out"])
    is_told = evidence.comparisons and any(aspect.answer in ("unknown", "differs") for aspect in others)
    return Answer("unknown") if answer.status == "unknown" and is_told else answer


def _state(evidence: Evidence) -> Answer:
    """An averaged copy that only the other command keeps leaves the training as it is, and the result perhaps not."""
    answer = state.otherwise(evidence)
    own, other = (run.first(Held) if run else None for run in map(evidence.replays.get, (Role.EXACT, Role.TWIN)))
    if own and other and (names := [name for name in other.names if name not in own.names]):
        text = f"What comes of {wording.listed(names)}: only the other command keeps that."
        return replace(answer, unjudged=[*answer.unjudged, Remark("state_of_the_other", text)])
    return answer


def _watched(evidence: Evidence) -> Iterator[Aspect]:
    for watched in evidence.watched:
        if not (compared := watched.compared):
            continue
        found = next((found for found in compared if found.gap.score > 1), compared[-1])
        own = Side(f"{found.own.value:g} {found.when}", found.own.site)
        other = Side(f"{found.other.value:g}", found.other.site)
        yield Aspect(watched.name, own, other, "differs" if found.gap.score > 1 else "agrees")


# In the order of the table.
WITH_ASPECTS = {
    "examples": WithAspects(_of_the_examples, _own_faults_with_examples, _examples_seen),
    "parameters": WithAspects(tensors.aspects),
    "gradient": WithAspects(forward.aspects, gradient.differences, _gradient),
    "precision": _with_the_others_faults(precision),
    "step": _with_the_others_faults(step),
    "update": WithAspects(stepping.of_the_update, usual_answer=update.otherwise),
    "ranks": _with_the_others_faults(ranks),
    "state": WithAspects(lambda evidence: (), state.differences, _state),
    "schedule": WithAspects(rates.aspects, schedule.differences),
    "metrics": WithAspects(_watched, metrics.differences, metrics.otherwise),
}
AGAINST: dict[str, Check] = CHECKS | WITH_ASPECTS


def table(evidence: Evidence) -> list[Aspect]:
    return [aspect for check in WITH_ASPECTS.values() for aspect in check.aspects(evidence)]


def shared_faults(evidence: Evidence) -> list[Difference]:
    """What the other command does wrong by itself. The same kind of fault in this one is no difference between them."""
    if evidence.against is None:
        return []
    return [found for check in CHECKS.values() for found in check.differences(evidence.against.other)]
