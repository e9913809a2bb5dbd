"""Phrases that several checks and causes use."""

import itertools
import math
from collections.abc import Iterable, Sequence

from sweepgrad.diagnosis.evidence.compare import Compared
from sweepgrad.diagnosis.evidence.update import Update
from sweepgrad.diagnosis.tolerances import SAME_FACTOR

MICRO_BATCHES, RANKS, BOTH, LOSS_SCALE = (
    "the number of micro-batches",
    "the number of ranks",
    "micro-batches times ranks",
    "the loss scale",
)


def listed(names: Sequence[str], most: int = 3) -> str:
    """ "a, b, c and 4 more"."""
    shown = [*names[:most], f"{len(names) - most} more"] if len(names) > most + 1 else list(names)
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def meanings(factor: float, update: Update) -> list[str]:
    """What the factor is, or is one over."""
    size = max(factor, 1 / factor) if factor > 0 else 0.0
    amounts = {MICRO_BATCHES: update.window, RANKS: update.ranks, LOSS_SCALE: update.loss_scale}
    found = [name for name, amount in amounts.items() if amount > 1 and math.isclose(size, amount, rel_tol=SAME_FACTOR)]
    pieces = update.window * update.ranks
    return found or ([BOTH] if pieces > 1 and math.isclose(size, pieces, rel_tol=SAME_FACTOR) else [])


def times(factor: float, update: Update) -> str:
    """A factor in the user's terms: "4.00 times the reference's, which is the number of micro-batches"."""
    if factor == 0:
        return "zero"
    digits = 2 if abs(factor - 1) > 0.05 else math.ceil(-math.log10(abs(factor - 1) or 1e-9)) + 1
    text = f"{factor:.{digits}f} times the reference's" if abs(factor) >= 0.1 else f"{factor:.3g} times the reference's"
    if names := meanings(factor, update):
        text += f", which is {'one over ' if factor < 1 else ''}{' and also '.join(names)}"
    return text


def share(error: float) -> str:
    return f"{error:.0%}" if error >= 0.095 else f"{100 * error:.2g}%"


def term(name: str | None) -> str:
    return f"the loss term {name}" if name else "the loss"


def is_or_are(names: Sequence[str]) -> str:
    return "is" if len(names) == 1 else "are"


def updates(steps: Iterable[int]) -> str:
    """ "updates 1 to 20 and 33"."""
    numbers, words = sorted(set(steps)), []
    for _, group in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        run = [str(step) for _, step in group]
        words += [f"{run[0]} to {run[-1]}"] if len(run) > 2 else run
    return f"update{'s' if len(numbers) > 1 else ''} {listed(words, len(words))}"


def how_far(found: Compared) -> str:
    """ "12% from the reference's, and 80% in head.bias"."""
    text, names = f"{share(found.whole.error)} from the reference's", [part.name for part in found.out]
    if not math.isfinite(found.whole.error):
        return f"not finite in {listed(names)}, and the reference's is"
    if names:
        text += f", and {share(found.out[0].gap.error)} in {names[0]}"
    if 1 < len(names) < len(found.parts):
        text += f"; {listed(names[1:])} {is_or_are(names[1:])} out too, and the rest is right"
    return text


def at(site: str | None) -> str:
    """The user's own line, in brackets."""
    return f" ({site.partition(' > ')[0]})" if site else ""
