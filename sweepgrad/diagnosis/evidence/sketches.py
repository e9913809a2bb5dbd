"""Arithmetic on sketches. They are linear, so what holds for them holds for the gradients behind them."""

from collections.abc import Sequence

import numpy as np

from sweepgrad.ledger import Sketch


def length(sketch: Sketch) -> float:
    return float(np.linalg.norm(sketch))


def distance(sketch: Sketch, other: Sketch) -> float:
    """Relative to the longer of the two. After an overflow it is NaN, which is within no limit."""
    longer = max(length(sketch), length(other))
    with np.errstate(invalid="ignore"):
        return length(sketch - other) / longer if longer else 0.0


def multiple(sketch: Sketch, of: Sketch) -> tuple[float, float]:
    """The factor that best turns `of` into `sketch`, and the share of `sketch` that it leaves unexplained."""
    if not (sketch.any() and of.any()):
        return (0.0, 1.0) if sketch.any() or of.any() else (1.0, 0.0)
    factor = float(sketch @ of / (of @ of))
    return factor, length(sketch - factor * of) / length(sketch)


def mixture(sketch: Sketch, parts: Sequence[Sketch]) -> tuple[list[float], float] | None:
    """Like `multiple`, for several parts. None when there are so many that anything would fit."""
    if len(parts) > len(sketch) // 2 or np.count_nonzero(sketch) < 2 * len(parts):
        return None
    weights = np.linalg.lstsq(np.array(parts).T, sketch, rcond=None)[0]
    return weights.tolist(), length(sketch - weights @ np.array(parts)) / length(sketch)


def alike(numbers: Sequence[float], tolerance: float) -> bool:
    return not numbers or max(numbers) - min(numbers) <= tolerance * max(map(abs, numbers))
