"""Is each value of Task.metrics a mean? Then a batch gives the same as its parts do, weighted by their counts."""

import contextlib
import math
from dataclasses import replace

from sweepgrad.folder.files import Json
from sweepgrad.training.evaluation import Evaluator, Numbers, Part, differing, mean_losses, mean_metrics

LEAST_EXAMPLES = 32


def no_means(evaluator: Evaluator) -> list[Json]:
    """The values of Seen.NO_MEAN. Nothing is said where the loss or random numbers could be the reason."""
    if evaluator.task.metrics is None or evaluator.collectives:
        return []
    length, size = evaluator.length, max(evaluator.cell.effective_batch, 4)
    count = min(-(-LEAST_EXAMPLES // size) * size, length)
    spread = [place * length // count for place in range(count)]  # A set that is sorted by class still gives all.
    batches = min(count, -(-count // size))
    wholes = [spread[start::batches] for start in range(batches)]
    cuts = [(whole, max(2, len(whole) // 6), len(whole) // 2) for whole in wholes]
    pieces = [piece for whole, a, b in cuts for piece in (whole[:a], whole[a:b], whole[max(a, b) :]) if piece]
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


def _by_examples(parts: list[Part]) -> Numbers:
    plain = [replace(part, counts={}) for part in parts]
    return mean_metrics(plain, plain)
