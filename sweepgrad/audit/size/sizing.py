"""Set a rank up for its cell's `size`."""

from collections.abc import Callable
from functools import partial
from typing import NoReturn

from sweepgrad.audit.size import checkpoints
from sweepgrad.audit.size.guard import Guard
from sweepgrad.audit.size.libraries import SmallModels, Weighing
from sweepgrad.audit.watcher import Watcher
from sweepgrad.ledger import Seen
from sweepgrad.runtime.numerics import out_of_memory
from sweepgrad.spec.cell import USUAL_STEPS, Cell

Excuse = Callable[[Exception], str | None]
LONGEST_QUOTE = 200


def install(
    cell: Cell, is_replay: bool, ranks: int, gpus: int, watcher: Watcher, give_up: Callable[[str], NoReturn]
) -> Excuse:
    """`ranks` and `gpus` are this node's. Returns what says why an error may be no fault of the real job's."""
    shrunk: list[str] = []

    def tell(words: str) -> None:
        shrunk.append(words)
        watcher.fact(Seen.SMALL_COPY, words)

    if cell.shrunk:
        watcher.fact(Seen.SMALL_COPY, cell.shrunk)
    if cell.size == "small":
        SmallModels(tell)
        checkpoints.cut_to_fit(tell)
    if is_replay:
        return lambda error: None
    guard = Guard(ranks, gpus, watcher.fact, give_up) if cell.size != "full" else None
    if guard:
        guard.watch_the_model()
    if guard and cell.size == "auto":
        Weighing(guard.expect)
        if cell.is_pasted:  # It is a look.
            steps = USUAL_STEPS if cell.steps == "all" else cell.steps
            watcher.forwards.at_each_module = lambda: guard.look_at_the_clock(watcher.recorder.step, steps)
    return partial(_excuse, guard, watcher.fact, lambda: bool(shrunk or cell.shrunk))


def _excuse(
    guard: Guard | None, fact: Callable[..., None], is_a_copy: Callable[[], bool], error: Exception
) -> str | None:
    if guard and (reason := guard.excuse()):
        return reason
    if not is_a_copy() or out_of_memory(error):
        return None
    fact(Seen.COPY_FAILED)
    what = f"{type(error).__name__}: {' '.join(str(error).split())[:LONGEST_QUOTE]}"
    return (
        f"The small copy raised {what}. The real job may not. Audit it with size=full, or shrink it by its own flags."
    )
