"""Does the resumed run go on as the unbroken one: with the next examples, to the same updates, for as long?"""

from collections.abc import Iterator

from sweepgrad.diagnosis import wording
from sweepgrad.diagnosis.checks.resume.parts import NotResumed, line_of, on_ranks
from sweepgrad.diagnosis.evidence.resume import Resume, examples, updates
from sweepgrad.diagnosis.evidence.resume.examples import OtherExamples
from sweepgrad.diagnosis.evidence.resume.pairs import RankPair
from sweepgrad.ledger import Moment, Seen
from sweepgrad.ledger.resumes import Intake, Subject

MOST_INDICES = 3
UNCERTAIN = ("other", "altered")  # Chance that was not seen may be behind these, so a second run must repeat them.


def other_examples(resume: Resume) -> dict[int, OtherExamples]:
    """By rank."""
    return {pair.rank: found for pair in resume.pairs if (found := examples.first_other(pair))}


def is_a_fault(resume: Resume, rank: int, found: OtherExamples) -> bool:
    if found.kind not in UNCERTAIN:
        return found.kind != "drawn"
    again = examples.of_examples(resume.pairs_again[rank]) if resume.pairs_again else []
    return found.place < len(again) and again[found.place][0].rows == found.got.rows


def of_the_examples(resume: Resume) -> Iterator[NotResumed]:
    found = other_examples(resume)
    if ranks := [rank for rank, own in found.items() if is_a_fault(resume, rank, own)]:
        first = found[ranks[0]]
        text = on_ranks(ranks, resume) + _in_words(resume.pairs[ranks[0]], first)
        yield NotResumed(Subject.EXAMPLES, text, site=first.got.site)
    else:
        yield from _windows(resume)


def _in_words(pair: RankPair, found: OtherExamples) -> str:
    text = f"the examples of update {pair.step(found.meant)} are "
    if found.source:
        back = found.source.moment <= found.meant.moment
        text += f"those of update {pair.step(found.source)}" + (" again" if found.source.moment < pair.start else "")
        if found.source.moment == found.meant.moment:
            text = f"update {pair.step(found.meant)} has the examples of another of its micro-batches"
        elif not back:
            text += ", so some are left out"
    elif found.kind == "seen":
        text += f"from another order, in which at least {found.seen} that this epoch has had already come again"
    elif found.kind == "altered":
        return f"{text}the same ones with other values, and not by chance"
    else:
        text += "not those that come next"
    if found.got.indices and found.meant.indices and found.got.indices != found.meant.indices:
        text += f" (rank {pair.rank} has {_indices(found.got)} in place of {_indices(found.meant)})"
    return text


def _indices(intake: Intake) -> str:
    indices = intake.indices or []
    return f"[{', '.join(map(str, indices[:MOST_INDICES]))}{', ...' if indices[MOST_INDICES:] else ''}]"


def _windows(resume: Resume) -> Iterator[NotResumed]:
    for pair in resume.pairs:
        other = examples.first_other(pair)  # Other examples may fill other numbers of micro-batches.
        for place, (own, meant) in enumerate(pair.windows):
            went_on = examples.left_out(pair) if place == 0 else 0
            is_lost = went_on and meant[went_on].adds_to_a_gradient and not own[0].adds_to_a_gradient
            if len(own) == len(meant) or (went_on and not is_lost) or (other and not went_on):
                continue
            text = f"update {pair.meant[place].step} is made of {len(own)} micro-batches and not {len(meant)}"
            if went_on:
                text = f"the gradient that update {pair.meant[0].step} had from {went_on} of its {len(meant)} "
                text += "micro-batches is lost"
            yield NotResumed(Subject.WINDOW, text, site=own[0].site if own else None)
            return


def of_the_updates(resume: Resume) -> Iterator[NotResumed]:
    """Ask only if all else agrees, since any other difference leads to this one."""
    going = updates.follow(resume)
    if going.gap is None or going.gap.outcome != "differs" or going.subject is None:
        return
    pair, found = resume.pairs[going.rank], going.gap
    text = f"from the same weights, examples and random numbers, in update {found.step} "
    if going.subject == Subject.UPDATE:
        text += f"the gradient is {wording.share(found.whole.error)} from the unbroken run's"
        text += _what_else_differs(*pair.windows[going.compared])
    else:
        names = wording.listed([part.name for part in found.out], 2)
        text += f"{names} changed otherwise than in the unbroken run, by {wording.share(found.out[0].gap.error)}"
    subject = Subject.COPIES if going.subject == Subject.COPIES else Subject.UPDATE
    yield NotResumed(subject, text, found.gap, line_of(resume, Subject.LOADING))


def _what_else_differs(own: list[Intake], meant: list[Intake]) -> str:
    for got, other in zip(reversed(own), reversed(meant), strict=False):
        if got.in_eval_mode != other.in_eval_mode:
            return f", and only the {'resumed' if got.in_eval_mode else 'unbroken'} run trains in eval mode"
        if got.loss is not None and other.loss is not None and f"{got.loss:.5g}" != f"{other.loss:.5g}":
            return f", and a micro-batch's loss is {got.loss:.5g} and not {other.loss:.5g}"
    return ""


def of_the_length(resume: Resume) -> Iterator[NotResumed]:
    if resume.resumed is None or resume.unbroken is None or (resume.resumed.of(Moment) and not resume.pairs):
        return
    left = {moment.step for moment in resume.unbroken.of(Moment) if moment.step >= resume.step}
    own, meant = len({moment.step for moment in resume.resumed.of(Moment)}), len(left)
    ended, should_end = (run.fact(Seen.ENDED) is not None for run in (resume.resumed, resume.unbroken))
    if (ended and own < meant) or (should_end and own > meant):
        text = f"it makes {'' if ended else 'at least '}{own} more update{'' if own == 1 else 's'}, and the unbroken "
        text += f"run {'' if should_end else 'at least '}{meant}"
        yield NotResumed(Subject.LENGTH, text, site=line_of(resume, Subject.LOADING))
