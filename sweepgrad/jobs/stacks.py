"""The stacks of ranks that hung, as faulthandler wrote them."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path

from sweepgrad.diagnosis.hangs.account import by_rank, named
from sweepgrad.jobs.failures import OURS

Stack = list[str]  # the innermost frame first
MOST_OF_LIBRARIES, MOST_OF_THE_USERS = 5, 5  # frames, each counted from the innermost
WAITING = re.compile(
    r"torch/(distributed|nn/parallel)/|in _engine_run_backward|sweepgrad/(training/figures|runtime/group)\.py"
)
OF_A_LIBRARY = re.compile(r"-packages/|/lib/python[\d.]+/")


def of_the_main_thread(path: Path) -> Stack:
    """faulthandler lists it last."""
    with contextlib.suppress(OSError):
        last = path.read_text(errors="replace").strip().split("\n\n")[-1]
        return [line for line in last.splitlines() if line.startswith("  File")]
    return []


def odd_one(stacks: Mapping[int, Stack], waiting: Collection[int]) -> int | None:
    """The rank that is not waiting for the others is the one that hung. Some are known to be `waiting`."""
    places = {rank: stack[0] if stack else "" for rank, stack in stacks.items()}
    busy = [rank for rank, place in places.items() if rank not in waiting and not WAITING.search(place)]
    # On a GPU, a rank may wait anywhere. Then only one that stands apart from the others can be named.
    apart = busy if len(busy) == 1 else [rank for rank in busy if list(places.values()).count(places[rank]) == 1]
    return apart[0] if len(apart) == 1 else None


def shown(stacks: Mapping[int, Stack], positions: Mapping[int, str], last: int | None) -> str:
    """Ranks that stand at the same place share one stack. That of the rank that hung comes `last`."""
    sharing = defaultdict(list)
    for rank in sorted(stacks, key=lambda rank: rank == last):
        sharing[positions.get(rank), _shortened(stacks[rank])].append(rank)
    blocks = []
    for (position, stack), ranks in sharing.items():
        title = by_rank(dict.fromkeys(ranks, position)) if position else named(ranks)
        blocks.append(f"{title}:\n{stack}" if stack else f"{title}.")
    return "\n".join(blocks)


def _shortened(stack: Stack) -> str:
    """The innermost frames, and the user's own however far out they lie."""
    frames = [frame for frame in stack if not any(f'"{ours}' in frame for ours in OURS) and "submitit" not in frame]
    users = [place for place, frame in enumerate(frames) if not OF_A_LIBRARY.search(frame)]
    kept = {*range(min(MOST_OF_LIBRARIES, len(frames))), *users[:MOST_OF_THE_USERS]}
    return "\n".join(frames[place] for place in sorted(kept, reverse=True))
