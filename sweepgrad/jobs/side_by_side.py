"""Run a local job's cells in as many lanes as the machine has room for. schedule.py chooses; this carries it out."""

import resource
import time
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait

from sweepgrad.folder import provenance
from sweepgrad.folder.files import tail
from sweepgrad.folder.plan import Plan
from sweepgrad.jobs import failures, forked, schedule
from sweepgrad.jobs.blame import Blame
from sweepgrad.jobs.failures import Failure
from sweepgrad.jobs.job import Job
from sweepgrad.jobs.lane import Lane
from sweepgrad.jobs.needs import Needs
from sweepgrad.jobs.rounds import Outcome, Rounds
from sweepgrad.jobs.schedule import Placed, Room
from sweepgrad.jobs.signals import Interrupted, Signals
from sweepgrad.spec import machine
from sweepgrad.spec.environment import set_variables

CHECK_S = 0.2  # between checks on the memory
HEADROOM = 1.25  # A rank is taken to need this much more than the largest so far.
RESERVE = 0.05  # of the memory that was free with no cell running. With less than that left, a cell is stopped.
NEXT = "next"  # Rank 0 sends this after each cell, and is told the index of another.


@dataclass
class Running:
    placed: Placed
    offered: list[str]  # the cells that its ranks know of
    since: float = 0.0  # when it was given its cell
    crowded: bool = False  # Another cell has run since then.
    leaving: bool = False  # It was given no further cell.

    @property
    def cell(self) -> str:
        return self.placed.ticket.cell


class SideBySide:
    def __init__(self, job: Job, plan: Plan, signals: Signals) -> None:
        self.job, self.store, self.plan, self.signals = job, job.store, plan, signals
        self.blame, self.needs = Blame(job, plan), Needs(job, plan, signals, pending := job.pending())
        self.queue = schedule.in_order(map(self.needs.ticket, pending))
        self.lanes: dict[Lane, Running] = {}
        self.trained: set[str] = set()  # tasks and scripts that have made an update, and so shown what memory they take
        self.largest_rank = self.budget = 1  # bytes
        self._spared = forked.children()  # W&B's worker

    def run(self) -> None:
        forked.adopt_orphans()
        provenance.versions()  # once for all lanes
        try:
            while self.queue or self.lanes:
                self.signals.check()
                self._start_what_fits()
                wait([lane.connection for lane in self.lanes], CHECK_S)
                for lane in [lane for lane in self.lanes if lane.has_news()]:
                    self._hear(lane)
                if len(self.lanes) > 1 and machine.free_memory() < RESERVE * self.budget:
                    self._stop_the_latest()
        finally:
            for lane in self.lanes:
                lane.interrupt()
            forked.end_children(self._spared)

    def _start_what_fits(self) -> None:
        if not self.lanes:
            self.budget = machine.free_memory()
        # Memory is measured only when all else leaves room.
        while schedule.for_new_ranks(self.queue, self._placed(), self.needs.room):
            room = self._room()
            if any(self.plan.entries[running.cell].source not in self.trained for running in self.lanes.values()):
                return
            if not (placed := schedule.for_new_ranks(self.queue, self._placed(), room)):
                return
            self._start(placed)

    def _placed(self, but: Lane | None = None) -> list[Placed]:
        return [running.placed for lane, running in self.lanes.items() if lane is not but]

    def _room(self) -> Room:
        peaks = [self.largest_rank, 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss]
        for heartbeat in self.job.heartbeats():
            peaks.append(heartbeat["peak"])
            if heartbeat["step"]:
                self.trained.add(self.plan.entries[heartbeat["cell"]].source)
        self.largest_rank = max(peaks)
        each, ranks = HEADROOM * self.largest_rank, sum(p.ticket.need.ranks for p in self._placed() if p.ticket.need)
        # The running ranks may yet grow, and other programs may have taken some of the budget.
        return replace(self.needs.room, ranks=int(min(self.budget / each, ranks + machine.free_memory() / each)))

    def _start(self, placed: Placed) -> None:
        ticket = placed.ticket
        forked.import_torch(self.job.threads, bool(self.plan.entries[ticket.cell].settings.script))
        self.signals.check()
        others = [other.cell for other in self.queue if other.kind == ticket.kind and other is not ticket]
        running = Running(placed, [ticket.cell, *others])

        def work(supervisor: Connection) -> Outcome:
            def choose_next() -> int:
                supervisor.send(NEXT)
                return int(supervisor.recv())

            machine.become_a_lane()
            if placed.gpus:
                set_variables({"CUDA_VISIBLE_DEVICES": ",".join(placed.gpus)})
            return Rounds(self.job, self.plan, self.signals, choose_next).run(running.offered)

        self._hand_over(running)
        self.lanes[Lane(work)] = running

    def _hand_over(self, running: Running) -> None:
        self.queue = [ticket for ticket in self.queue if ticket is not running.placed.ticket]
        running.since, running.crowded = time.monotonic(), False
        self.store.cell(running.cell).forget_neighbours()
        others = [other for other in self.lanes.values() if other is not running and not other.leaving]
        if not others:
            return
        for one in [running, *others]:
            if not one.crowded:
                one.crowded = True
                self.store.cell(one.cell).note_a_neighbour()

    def _hear(self, lane: Lane) -> None:
        running, message = self.lanes[lane], lane.receive()
        if message == NEXT:
            return lane.send(self._next_for(lane, running))
        if isinstance(message, Interrupted):
            raise message
        self._remove(lane, tidy=isinstance(message, Outcome))
        self.signals.check()
        if isinstance(message, Outcome):
            self._settle(running, message)
        elif running.crowded:
            self._try_alone(running.cell)
        elif not self.store.cell(running.cell).record():
            failure = Failure(
                running.cell, None, "The job died while it ran this cell.", tail(self.job.log, failures.LOG_LINES)
            )
            failure.record(self.store, running.cell, self.job.log)

    def _next_for(self, lane: Lane, running: Running) -> int:
        """An index into the cells that it was offered, or one past their end."""
        done, room = running.placed.ticket, self._room() if running.placed.ticket.need else self.needs.room
        self.trained.add(self.plan.entries[done.cell].source)
        ticket = schedule.for_warm_ranks(done, self.queue, self._placed(but=lane), room)
        if ticket is None or ticket.cell not in running.offered:
            running.leaving = True
            return len(running.offered)
        running.placed = replace(running.placed, ticket=ticket)
        self._hand_over(running)
        return running.offered.index(ticket.cell)

    def _remove(self, lane: Lane, tidy: bool) -> None:
        """`tidy`: it has ended its ranks and deleted its round."""
        running = self.lanes.pop(lane)
        lane.close()
        if not tidy:
            forked.end_children(self._spared | {other.pid for other in self.lanes})
            for round in self.job.rounds():
                if any(heartbeat["cell"] == running.cell for heartbeat in round.read("pulse").values()):
                    round.discard()

    def _settle(self, running: Running, outcome: Outcome) -> None:
        cell, entry, failure = running.cell, self.plan.entries[running.cell], outcome.failure
        if entry.settings.script and not failure and entry.source not in self.needs.has_run:
            self.trained.add(entry.source)
            self.needs.has_run.add(entry.source)
            self.queue = [self.needs.ticket(ticket.cell) for ticket in self.queue]
        if failure and failures.FILE_TAKEN in failure.exception:  # So would the other cells of its task be.
            alike = [one.cell for one in self.queue if self.plan.entries[one.cell].source == entry.source]
            self.needs.alone.update(alike)
            self.queue = [self.needs.ticket(ticket.cell) for ticket in self.queue]
            return self._try_alone(cell)
        had_a_share = running.crowded or running.placed.gpus
        if failure and had_a_share and (entry.settings.script or failures.may_lack_room(failure)):
            if failure.again:  # A rank took the loss of its peer for a fault of FSDP's.
                self.store.cell(cell).one_block_file.unlink(missing_ok=True)
            return self._try_alone(cell)
        if failure and failure.cell in (cell, None):  # Or else a rank failed between two cells, which costs neither.
            others = [other.cell for other in self.lanes.values()]
            failed = self.blame.record(failure, [cell], outcome.provenance, others)
            self.queue = [ticket for ticket in self.queue if ticket.cell not in failed]
        if not self._has_ended(cell):
            self.queue.insert(0, self.needs.ticket(cell))

    def _has_ended(self, cell: str) -> bool:
        return self.store.cell(cell).record() is not None

    def _try_alone(self, cell: str) -> None:
        """Last, so that the machine need not empty for each such cell. A reference goes first: verdicts wait for it."""
        if not self._has_ended(cell):
            self.store.cell(cell).too_large_file.unlink(missing_ok=True)  # With it, the cell would have run alone.
            self.needs.alone.add(cell)
            place = 0 if self.plan.entries[cell].reference == cell else len(self.queue)
            self.queue.insert(place, self.needs.ticket(cell))

    def _stop_the_latest(self) -> None:
        """Before the machine swaps, or the kernel kills a process of its own choice."""
        lane, running = max(self.lanes.items(), key=lambda item: item[1].since)
        lane.interrupt()
        self._remove(lane, tidy=False)
        self._try_alone(running.cell)
