"""Find a hang that lies beyond a script's `steps`: at the end of an epoch, or of the script.

Unequal numbers of batches prove nothing, since a script may allow for them. So where there is a sign of trouble, the
script is run on with the middle of each epoch cut out. Nothing is run where there is none.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from sweepgrad.audit.replay import loops
from sweepgrad.diagnosis.evidence import of_script, optimizers, windows
from sweepgrad.diagnosis.hangs.account import by_rank
from sweepgrad.folder.files import Json
from sweepgrad.folder.store import CellFolder
from sweepgrad.jobs.failures import Failure
from sweepgrad.jobs.hangs import add_to_the_ledger
from sweepgrad.ledger import Epoch, Ledger, Replay, Role, Seen
from sweepgrad.ledger.collectives import Drift, LimitInReach, Mismatch, Parting, Unproven

Run = Callable[[Replay], tuple[Failure | None, dict[int, Json]]]
NO_LIMIT = 10**9  # updates. The ranks stop by the clock instead.
ONE_MORE = 3  # updates, for a rank that was stopped to reach its next collective
BEFORE_THE_CUT, AFTER_THE_CUT = 2, 2  # updates that are kept of each epoch, at least
MOST_SPARE = 32  # further batches that are kept, since a later epoch may be shorter than the first
CUT = "This was seen, and the updates were counted, with the middle of each epoch cut out"


def beyond_the_stop(failure: Failure, steps: int, folder: CellFolder, run: Run) -> Failure:
    """A rank waited for one that had been stopped. Only more updates show whether that one would have come."""
    further, _ = run(_order(steps + ONE_MORE))
    _discard_ledgers(folder)
    return further if further and further.mismatch else failure


class FarEnds:
    """Stands between a cell's replays and their ranks, to learn from those that reach the end of an epoch."""

    def __init__(self, folder: CellFolder, ranks: int, run: Run, brief: bool) -> None:
        self.folder, self.ranks, self.run = folder, ranks, run
        self.main = None if brief or ranks == 1 else folder.read_ledger(ranks)
        self._in_replays: dict[bool, Failure | None] = {}  # by the kind of cut
        self._with_a_cut: Failure | None = None  # the mismatch that both kinds of cut are known to end in
        self._tried = self._settled = self._limit_in_reach = False
        if self.main and self._has_more_to_run(self.main) and (self.main.first(Drift) or _unequal(self.main)):
            self._run_on(self.main)

    def replay(self, order: Replay) -> tuple[Failure | None, dict[int, Json]]:
        if order.role == Role.EXACT and order.skipped_updates:
            failure, reports = (self._with_a_cut, {}) if self._with_a_cut else self.run(order)
            self._in_replays[order.counts_on] = failure
            return failure, reports
        if order.error_at_the_end and self.main and not self._tried:
            self._learn_from_the_replays(self.main)
        return self.run(replace(order, error_at_the_end=None) if self._settled else order)

    def _learn_from_the_replays(self, main: Ledger) -> None:
        """A cut is the same for ranks that take the same batches, so it cannot be what parted those."""
        failures = [self._in_replays.get(counts_on) for counts_on in (True, False)]
        proven = [Mismatch(**failure.mismatch) for failure in failures if failure and failure.mismatch]
        sizes = {epoch.dataset_size for epoch in _last_epochs(main)}
        if len(proven) == len(failures) and len(sizes) == 1 and proven[0].how != Parting.BATCHES:
            self._tried = self._settled = True
            add_to_the_ledger(self.folder, _seen_with_a_cut(proven[0]))
        elif all(failure and (failure.mismatch or failure.cut_short) for failure in failures):
            self._run_on(main)

    @staticmethod
    def _has_more_to_run(main: Ledger) -> bool:
        if main.fact(Seen.ENDED) or main.first(Mismatch) or of_script.trains_alone(main):
            return False
        return bool(_last_epochs(main)) and not of_script.find_obstacle(main, None)

    def _run_on(self, main: Ledger) -> None:
        self._tried = True
        epochs, window = _last_epochs(main), windows.usual(windows.updates_of(optimizers.first(main))) or 1
        if not epochs:
            return
        lengths, order = [epoch.batches or 0 for epoch in epochs], _with_a_cut(main, window)
        failure, ended = self._try(order)
        loop = loops.at(epochs[0].site)
        is_certain = _must_part(loop, lengths, window) and not self._limit_in_reach
        if failure and order.skipped_updates:  # The script may have missed the cut. It may notice the other kind.
            again, ended = self._try(replace(order, counts_on=False))
            failure = self._with_a_cut = failure if again else None
        likely = is_certain and _unequal(main) and not loop.limits
        if failure and order.skipped_updates and not is_certain:  # It may stop in time among the batches that were cut.
            order, likely = _order(NO_LIMIT), True
            failure, ended = self._try(order)
        # Either way, it is then known what to make of a replay that fails at the end of its epoch.
        self._settled = bool(failure or (ended and self._with_a_cut))
        if failure and failure.mismatch:
            found = Mismatch(**failure.mismatch)
            add_to_the_ledger(self.folder, _seen_with_a_cut(found) if order.skipped_updates else found)
        elif not ended and (likely or _unequal(main)):
            add_to_the_ledger(self.folder, _undecided(lengths, likely))

    def _try(self, order: Replay) -> tuple[Failure | None, bool]:
        """A failure that proves a mismatch, and whether the script got to its own end."""
        failure, reports = self.run(order)
        run = self.folder.read_ledger(self.ranks, order.name)
        self._limit_in_reach |= run is not None and any(run.of(LimitInReach, rank) for rank in range(self.ranks))
        _discard_ledgers(self.folder)
        return failure if failure and failure.mismatch else None, bool(reports and run and run.fact(Seen.ENDED))


def _order(steps: int) -> Replay:
    return Replay(Role.FAR_END, steps, compared=[], watched_until=0, passes=[], at_the_model=False)


def _with_a_cut(main: Ledger, window: int) -> Replay:
    """It comes after the update in which ranks drifted apart, and leaves the shortest loader a few more."""
    lengths, drift = [epoch.batches or 0 for epoch in _last_epochs(main)], main.first(Drift)
    before = max(BEFORE_THE_CUT, drift.step + 1 if drift else 0)
    spare = min(2 * (max(lengths) - min(lengths)), MOST_SPARE)
    cut = max(0, (min(lengths) - spare) // window - before - AFTER_THE_CUT)
    return replace(_order(NO_LIMIT), compared=[before], skipped_updates=cut, window=window, counts_on=True)


def _must_part(loop: loops.Loop, lengths: list[int], window: int) -> bool:
    """Whether the script takes all its batches, with or without a cut, and steps alike in both.

    Where a short last window decides if the ranks make as many updates, it must count with enumerate to notice the cut.
    """
    if len(set(lengths)) == 1:
        return loop.understood
    differ = [len({rounded(length / window) for length in lengths}) > 1 for rounded in (math.floor, math.ceil)]
    return loop.understood and not loop.skips and (all(differ) or (any(differ) and loop.enumerates))


def _last_epochs(main: Ledger) -> list[Epoch]:
    """Each rank's, or none if one's length is not known."""
    last = next(reversed(main.across(Epoch)), ())
    return list(last) if all(epoch.batches for epoch in last) else []


def _unequal(main: Ledger) -> bool:
    return any(len({epoch.batches for epoch in epochs}) > 1 for epochs in main.across(Epoch))


def _seen_with_a_cut(found: Mismatch) -> Mismatch:
    return replace(found, text=f"{found.text}. {CUT}")


def _undecided(lengths: list[int], likely: bool) -> Unproven:
    have = by_rank({rank: f"has {length}" for rank, length in enumerate(lengths)})
    how = f"have unequal numbers of batches ({have})" if len(set(lengths)) > 1 else "skip different batches"
    text = (
        f"Whether the ranks end together: they {how}, and will hang unless the script stops all after the same update. "
        "A further run did not get that far. Audit it on less data, or for fewer epochs."
    )
    return Unproven("unequal_batches", text, likely)


def _discard_ledgers(folder: CellFolder) -> None:
    for path in folder.replay_files(Role.FAR_END):
        path.unlink()
