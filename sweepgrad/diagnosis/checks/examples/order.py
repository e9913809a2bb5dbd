"""Does a loader that was asked to shuffle give each epoch in a new order?"""

import itertools
from collections.abc import Iterator

from sweepgrad.diagnosis.answers import Difference
from sweepgrad.diagnosis.evidence import Course, samples
from sweepgrad.ledger import Epoch

LEAST_BITS = 16  # Two orders that say less may be the same by chance.
LEAST_BATCHES = 3  # in an epoch, likewise


class SameOrder(Difference):
    pass


class Cycled(Difference):
    """The first epoch's batches came again, and the loader was not asked."""


def differences(course: Course) -> Iterator[Difference]:
    yield from _repeated_pass(course)
    yield from _cycled(course)


def _repeated_pass(course: Course) -> Iterator[Difference]:
    passes = {epoch.number: epoch for epoch in course.ledger.of(Epoch)}
    for first, second in itertools.pairwise(samples.epochs(course.updates, 0)):
        orders = [[index for _, piece in pairs for index in piece.indices or ()] for pairs in (first, second)]
        shared, epoch = min(map(len, orders)), passes.get(second[0][1].epoch or 0)
        by_chance = shared * max(1, len(set(orders[0])).bit_length() - 1) < LEAST_BITS
        same = orders[0][:shared] == orders[1][:shared] and first[0][1].labels == second[0][1].labels
        if epoch and epoch.shuffles and same and not by_chance:
            text = "the loader was asked to shuffle, and gave two epochs in a row in the same order"
            yield SameOrder(text, second[0][0], epoch.site)


def _cycled(course: Course) -> Iterator[Difference]:
    """itertools.cycle keeps a loader's first epoch, and gives it again without asking the loader."""
    passes, epoch = samples.epochs(course.updates, 0), course.ledger.first(Epoch)
    if len(passes) != 1 or not (epoch and epoch.shuffles) or len(passes[0]) < LEAST_BATCHES:
        return
    everything = [(update.step, piece) for update in course.updates for piece in samples.pieces(update, 0)]
    first = [piece.inputs for _, piece in itertools.takewhile(lambda pair: pair[1].epoch is not None, everything)]
    later = [(step, piece) for step, piece in everything[len(first) :] if piece.inputs][: len(first) - 1]
    if len(later) > 1 and [piece.inputs for _, piece in later] == first[: len(later)]:
        text = "the batches of a shuffling loader's first epoch came again in the same order, without a new pass"
        yield Cycled(text, later[0][0], epoch.site)
