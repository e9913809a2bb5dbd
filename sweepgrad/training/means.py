"""Is each value of Task.metrics a mean? Then a batch gives the same as its parts do, weighted by their counts."""

import contextlib
import math
from dataclasses import replace

from sweepgrad.folder.files import Json
from sweepgrad.training.evaluation import BatchResult, Evaluator, Numbers, differing, mean_losses, mean_metrics

LEAST_EXAMPLES = 32
LEAST_BATCH = 4  # that can be cut into unequal parts
FIRST_CUT = 6  # The first part is a sixth of its batch, so that the parts weigh differently.


def no_means(evaluator: Evaluator) -> list[Json]:
    """The values of Seen.NO_MEAN. Nothing is said where the loss or random numbers could be the reason."""
    if evaluator.task.metrics is None or evaluator.collectives:
        return []
    length, size = evaluator.length, max(evaluator.cell.effective_batch, LEAST_BATCH)
    count = min(-(-LEAST_EXAMPLES // size) * size, length)
    spread = [place * length // count for place in range(count)]  # A set that is sorted by class still gives all.
    batches = min(count, -(-count // size))
    wholes = [spread[start::batches] for start in range(batches)]
    pieces = [piece for whole in wholes for piece in _cut_unevenly(whole)]
    with contextlib.suppress(Exception):  # These are batches that the cell itself never evaluates.
        whole, parts = (evaluator.measure(some, predict=False) for some in (wholes, pieces))
        meant, got = mean_metrics(whole, whole), mean_metrics(parts, parts)
        if (names := differing(meant, got)) and not differing(mean_losses(whole, whole), mean_losses(parts, parts)):
            again = evaluator.measure(wholes, draw=1, predict=False)
            at_random = differing(meant, mean_metrics(again, again))
            not_by_examples = differing(_by_examples(whole), _by_examples(parts))
            return [
                {"name": name, "examples": count, "whole": meant[name], "parts": got.get(name, math.nan)}
                | {"over_examples": name not in not_by_examples}
                for name in names
                if name not in at_random
            ]
    return []


def _cut_unevenly(indices: list[int]) -> list[list[int]]:
    first = max(2, len(indices) // FIRST_CUT)
    second = max(first, len(indices) // 2)
    return [piece for piece in (indices[:first], indices[first:second], indices[second:]) if piece]


def _by_examples(parts: list[BatchResult]) -> Numbers:
    plain = [replace(part, counts={}) for part in parts]
    return mean_metrics(plain, plain)
