"""What the supervisor concludes from the collectives that a round's ranks have noted."""

import time
from dataclasses import replace

from sweepgrad import ledger
from sweepgrad.diagnosis.hangs import account, origins
from sweepgrad.diagnosis.hangs.proofs import Meetings, Proof
from sweepgrad.folder.round import Round
from sweepgrad.folder.store import CellFolder
from sweepgrad.folder.trails import Trails
from sweepgrad.jobs import stacks
from sweepgrad.jobs.failures import RAISE_THE_TIMEOUT, Failure, hide_in_a_mismatch
from sweepgrad.ledger import Fact, Seen
from sweepgrad.ledger.collectives import Drift, Mismatch, Unproven
from sweepgrad.secrets.hidden import Secrets

QUIET_S = 2  # with no heartbeat, before the notes are read at all. A healthy run seldom pays for that.
LOOK_S = 1.5  # between two looks: enough for each rank to have given its word anew
SHARE_OF_THE_TIME = 0.1  # that looks may take, in a run with millions of collectives
NO_MATCH = "The ranks' collectives do not match."
WAITS_FOR_A_STOPPED_RANK = "A rank was left waiting for one that had made its last update"


class Hangs:
    def __init__(self, round: Round, size: int) -> None:
        self.round, self.size, self._trails = round, size, Trails(round, size)
        self._next_look = 0.0
        self._seen: list[tuple[int, int] | None] = []  # of each rank in the last look: its calls, and its seconds still

    def look(self, quiet: float) -> Failure | None:
        """While the ranks run. `quiet`: the seconds since the last heartbeat."""
        started = time.monotonic()
        if quiet < QUIET_S or started < self._next_look or self.size == 1:
            return None
        met = Meetings(self._trails.read())
        proof, still = met.conflict() or met.abandoned(messages_too=False), self._all_stood_still(met)
        if proof or (still and (proof := met.deadlock())):
            return self._proven(proof, met)
        if still and met.stopped and met.all_wait() and self.round.read("done").keys() >= set(met.stopped):
            return self._left_waiting(met)
        self._next_look = started + max(LOOK_S, (time.monotonic() - started) / SHARE_OF_THE_TIME)
        return None

    def _all_stood_still(self, met: Meetings) -> bool:
        """Since the last look. An old word proves nothing: its rank may be computing, and holding the GIL."""
        before, words = self._seen, [trail.standstill for trail in met.trails]
        self._seen = [(word.calls, word.seconds) if word else None for word in words]
        pairs = (pair for trail, *pair in zip(met.trails, before, self._seen, strict=False) if not trail.end)
        return bool(before) and all(old and new and new[0] == old[0] and new[1] > old[1] for old, new in pairs)

    def explain(self, failure: Failure) -> Failure:
        """After a rank has failed. An error of the script's own stays the error."""
        met = Meetings(self._trails.read())
        if proof := met.conflict():
            if failure.in_a_collective:
                return self._proven(proof, met)
            if any(call.collective.handling for call in proof.calls.values()):
                return failure
            return replace(failure, mismatch=vars(account.mismatch(proof, met)), stuck=True)
        proof = met.abandoned(messages_too=failure.in_a_collective)
        if proof and (failure.in_a_collective or self._ended_by_itself(failure.rank, proof, met)):
            return self._proven(proof, met)
        if failure.in_a_collective and met.stopped and met.open:
            return self._left_waiting(met)
        return failure

    @staticmethod
    def _ended_by_itself(rank: int | None, proof: Proof, met: Meetings) -> bool:
        """Its error is then sweepgrad's, such as that it never stepped."""
        return rank is not None and rank in proof.gone and met.trails[rank].end is not None

    def timed_out(self, seconds: float) -> Failure:
        """After the ranks were asked for their stacks."""
        met = Meetings(self._trails.read())
        if proof := met.conflict() or met.abandoned(messages_too=False):
            return self._proven(proof, met)
        every = {rank: stacks.of_the_main_thread(self.round.file("stack", rank)) for rank in range(self.size)}
        every |= {rank: [] for rank in self.round.read("done")}
        waiting = {rank for rank, stack in every.items() if not stack or met.waits_in(rank)}
        positions = {rank: account.position(rank, met) for rank, trail in enumerate(met.trails) if trail.calls}
        rank = stacks.odd_one(every, waiting)
        exception = f"Hung: no rank made progress for {seconds:g} s. {RAISE_THE_TIMEOUT}"
        return Failure(self._cell(rank), rank, exception, stacks.shown(every, positions, rank), stuck=not met.stopped)

    def _proven(self, proof: Proof, met: Meetings) -> Failure:
        found = account.mismatch(proof, met)
        return Failure(self._cell(found.rank), found.rank, NO_MATCH, mismatch=vars(found), stuck=True)

    def _left_waiting(self, met: Meetings) -> Failure:
        positions = account.by_rank({rank: account.position(rank, met) for rank in range(self.size)})
        rank = next((rank for rank in range(self.size) if met.waits_in(rank)), None)
        exception = f"{WAITS_FOR_A_STOPPED_RANK}: {positions}. Raise steps, to see whether they would have met."
        return Failure(self._cell(rank), rank, exception, cut_short=True)

    def _cell(self, rank: int | None) -> str | None:
        return self.round.read("pulse").get(rank or 0, {}).get("cell")


def conclude(round: Round, size: int, folder: CellFolder, secrets: Secrets) -> None:
    """After a main run. Ranks can get through a mismatch, as when one adds floats to another's whole numbers."""
    met = Meetings(Trails(round, size).read())
    if proof := met.conflict() or met.abandoned(messages_too=False):
        return add_to_the_ledger(folder, Mismatch(**hide_in_a_mismatch(vars(account.mismatch(proof, met)), secrets)))
    if calls := origins.silent_crossing(met):
        add_to_the_ledger(folder, account.crossing_in_doubt(calls))
    for channel in met.channels:
        if calls := origins.start_of_drift(channel, channel.complete):
            add_to_the_ledger(folder, Drift(max(call.updates for call in calls.values()) + 1))


def add_to_the_ledger(folder: CellFolder, entry: Mismatch | Drift | Unproven) -> None:
    lines = [Fact(Seen.LINE, line) for line in entry.lines] if isinstance(entry, Mismatch) else []
    with open(folder.ledger(0), "a") as file:
        file.writelines(ledger.encode(one) + "\n" for one in (entry, *lines))
