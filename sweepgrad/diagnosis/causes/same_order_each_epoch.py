"""A loader that was asked to shuffle gives every epoch in one order."""

import itertools
from collections.abc import Iterator

from sweepgrad.diagnosis.evidence import Course, Evidence, samples
from sweepgrad.diagnosis.verdict import Cause, Finding
from sweepgrad.ledger import Epoch


def find(evidence: Evidence) -> Iterator[Finding]:
    for course in evidence.courses:
        for found in _repeated_pass(course):
            yield Finding(found.evidence, found.step, found.site, _fix(evidence))
        yield from _cycled(course)


def _fix(evidence: Evidence) -> str:
    if evidence.uses("set_epoch"):
        return "Give set_epoch a number that changes, and call it on this loader's sampler before the loop begins."
    return "" if evidence.uses("DistributedSampler") else "Seed the generator that shuffles once, not in every epoch."


def _repeated_pass(course: Course) -> Iterator[Finding]:
    passes = {epoch.number: epoch for epoch in course.ledger.of(Epoch)}
    for first, second in itertools.pairwise(samples.epochs(course.updates, 0)):
        orders = [[index for _, piece in pairs for index in piece.indices or ()] for pairs in (first, second)]
        shared, epoch = min(map(len, orders)), passes.get(second[0][1].epoch or 0)
        by_chance = shared * max(1, len(set(orders[0])).bit_length() - 1) < 16  # bits
        same = orders[0][:shared] == orders[1][:shared] and first[0][1].labels == second[0][1].labels
        if epoch and epoch.shuffles and same and not by_chance:
            text = "the loader was asked to shuffle, and gave two epochs in a row in the same order"
            yield Finding(text, second[0][0], epoch.site)


def _cycled(course: Course) -> Iterator[Finding]:
    """itertools.cycle keeps a loader's first epoch, and gives it again without asking the loader."""
    passes, epoch = samples.epochs(course.updates, 0), course.ledger.first(Epoch)
    if len(passes) != 1 or not (epoch and epoch.shuffles) or len(passes[0]) < 3:
        return
    everything = [(update.step, piece) for update in course.updates for piece in samples.pieces(update, 0)]
    first = [piece.inputs for _, piece in itertools.takewhile(lambda pair: pair[1].epoch is not None, everything)]
    later = [(step, piece) for step, piece in everything[len(first) :] if piece.inputs][: len(first) - 1]
    if len(later) > 1 and [piece.inputs for _, piece in later] == first[: len(later)]:
        text = "the batches of a shuffling loader's first epoch came again in the same order, without a new pass"
        fix = "Loop over the DataLoader anew for each epoch: itertools.cycle repeats the first."
        yield Finding(text, later[0][0], epoch.site, fix)


CAUSE = Cause(
    id="same_order_each_epoch",
    kind="bug",
    check="examples",
    symptom="The loss repeats a pattern every epoch.",
    meaning=__doc__,
    fix="Call sampler.set_epoch(epoch) before each epoch's loop.",
    find=find,
    changes_the_gradient=False,
)
