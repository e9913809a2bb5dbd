"""The truth about a loop: do its ranks end with the weights that one process ends with?"""

import hashlib
import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path

from generated_loops import ONE_PROCESS, Loop, candidates

# Gaps are shares of the distance that one process moves the weights.
SAME_UP_TO = 1e-9  # Rounding in float64 stays far below it.
DIFFERS_ABOVE = 1e-3  # A wrong factor that Adam or a clip cancels, but for its epsilon, stays below it.


@dataclass(frozen=True)
class Truth:
    dropped: str | None = None  # Why the loop cannot serve, if it cannot.
    gap: float = math.nan  # Between the furthest rank and one process.
    shared_change: float = math.nan  # Between one process with the edits and one without them.

    @property
    def answer(self) -> str:
        if self.gap <= SAME_UP_TO:
            return "same"
        return "differs" if self.gap > DIFFERS_ABOVE else "tiny"


def loop_and_truth(seed: int, folder: Path) -> tuple[Loop, Truth]:
    """The seed's first loop that trains. Truths are kept in the folder, by the script's text and layout."""
    folder.mkdir(parents=True, exist_ok=True)
    for loop in candidates(seed):
        key = hashlib.sha256(f"{loop.layout}\n{loop.source}\n{loop.unedited_source}".encode()).hexdigest()
        path = folder / f"{key[:16]}.json"
        if not path.exists():
            path.write_text(json.dumps(asdict(measure(loop))))
        truth = Truth(**json.loads(path.read_text()))
        if not truth.dropped:
            return loop, truth
        if not loop.edits and not loop.rewrites and truth.dropped.startswith("it crashes"):
            raise RuntimeError(f"A correct loop of seed {seed} does not run ({loop.recipe}): {truth.dropped}")


def measure(loop: Loop) -> Truth:
    from float64_training import DidNotFinish, train  # It imports torch, which kept truths do not need.

    try:
        (alone,) = train(loop.source, ONE_PROCESS)
        if not alone.final_loss < alone.first_loss:
            return Truth(dropped="it does not learn in one process")
        ranks = train(loop.source, loop.layout)
        (unedited,) = train(loop.unedited_source, ONE_PROCESS) if loop.edits else (alone,)
    except DidNotFinish as error:
        return Truth(dropped=str(error))
    if not all(math.isfinite(rank.final_loss) for rank in ranks):
        return Truth(dropped="it is not finite in its layout")

    moved = math.dist(alone.first, alone.final)
    gap = max(math.dist(rank.final, alone.final) for rank in ranks) / moved
    return Truth(gap=gap, shared_change=math.dist(unedited.final, alone.final) / moved)
