"""Read what a round's ranks have noted of their collectives.

A line of a rank's file is one of three things: a ledger entry; a call, as the number of the Collective that describes
it, the updates so far and the batches taken; or word that the last call with some number never started.
"""

import contextlib

from sweepgrad import ledger
from sweepgrad.folder.files import open_fresh, read_json
from sweepgrad.folder.round import Round
from sweepgrad.ledger.collectives import Call, Collective, Leaving, Standstill, Trail

TAKEN_BACK = "-"


class Trails:
    """Each `read` goes on where the last one stopped."""

    def __init__(self, round: Round, ranks: int) -> None:
        self.round = round
        self._trails = [Trail() for _ in range(ranks)]
        self._described: list[list[Collective]] = [[] for _ in range(ranks)]
        self._offsets = [0] * ranks

    def read(self) -> list[Trail]:
        for rank, trail in enumerate(self._trails):
            word = read_json(self.round.file("standstill", rank))
            for line in self._new_lines(rank):
                _add(line, trail, self._described[rank])
            trail.standstill = Standstill(**word) if word and word["calls"] == len(trail.calls) else None
        return self._trails

    def _new_lines(self, rank: int) -> list[str]:
        with contextlib.suppress(OSError), open_fresh(self.round.file("calls", rank)) as file:
            file.seek(self._offsets[rank])
            whole, end, _ = file.read().rpartition(b"\n")
            self._offsets[rank] += len(whole + end)
            return whole.decode().splitlines()
        return []


def _add(line: str, trail: Trail, described: list[Collective]) -> None:
    if line.startswith(TAKEN_BACK):
        collective = described[int(line.removeprefix(TAKEN_BACK))]
        trail.calls.remove(next(call for call in reversed(trail.calls) if call.collective is collective))
    elif not line.startswith("{"):
        number, updates, taken = map(int, line.split())
        trail.calls.append(Call(described[number], len(trail.calls), updates, taken))
    elif isinstance(entry := ledger.decode(line), Collective):
        described.append(entry)
    elif entry.how == Leaving.DESTROYED:
        trail.destroyed.append(entry)
    else:
        trail.end = entry
