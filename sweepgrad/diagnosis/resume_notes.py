"""What is worth knowing about a resume, and is no fault."""

from collections.abc import Iterator

from sweepgrad.diagnosis import wording
from sweepgrad.diagnosis.answers import Remark
from sweepgrad.diagnosis.checks.resume import going_on
from sweepgrad.diagnosis.checks.resume.parts import line_of, on_ranks, shown
from sweepgrad.diagnosis.evidence.resume import Resume, examples
from sweepgrad.ledger.resumes import Subject


def take(resume: Resume) -> Iterator[Remark]:
    if resume.opened and resume.opened.hidden:
        text = f"The resumed run was not shown your {shown(resume, resume.opened.hidden)}, which it would have taken"
        yield Remark("older_checkpoints", f"{text} for the newest checkpoint.")
    if not (resume.pairs and resume.took_the_checkpoint):
        return
    at = wording.at(line_of(resume, Subject.LOADING))
    lost = {pair.rank: names for pair in resume.pairs if (names := examples.not_restored(pair))}
    names = sorted({name for own in lost.values() for name in own})
    if _all_have_rank_0s(resume, lost):
        text = f"After a resume every rank has rank 0's random numbers ({wording.listed(names)}), so the ranks draw"
        yield Remark("resume_rank_0s_random", f"{text} the same dropout and noise. Save and load each rank's own{at}.")
    elif lost:
        text = f"After a resume, {on_ranks(list(lost), resume)}the random numbers ({wording.listed(names)}) are not"
        yield Remark(
            "resume_random",
            f"{text} those of the unbroken run, so dropout, augmentation or a shuffle is drawn otherwise. To repeat a "
            f"run exactly, save and load each rank's generators{at}.",
        )
    by_chance = [
        found for rank, found in going_on.other_examples(resume).items() if not going_on.is_a_fault(resume, rank, found)
    ]
    if by_chance and by_chance[0].kind == "altered" and resume.pairs_again:
        yield Remark(
            "resume_other_data",
            "Each resume gives other values for the same examples. If the data is made or split at random, seed that: "
            "held-out examples may otherwise be trained on.",
        )
    elif by_chance and (not lost or by_chance[0].kind == "other"):
        yield Remark("resume_other_order", "After a resume, the examples come in a new random order.")


def _all_have_rank_0s(resume: Resume, lost: dict[int, list[str]]) -> bool:
    if 0 in lost or not lost:
        return False
    first = [examples.side_by_side(pair)[0][0].random for pair in resume.pairs if examples.side_by_side(pair)]
    return all(own.get(name) == first[0].get(name) for own in first for names in lost.values() for name in names)
