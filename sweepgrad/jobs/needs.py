"""What each of a local job's cells needs of the machine, and which cells must have it to themselves."""

import json
import os
import time
from collections.abc import Sequence

from sweepgrad.folder.plan import Plan
from sweepgrad.jobs import schedule
from sweepgrad.jobs.forked import import_torch
from sweepgrad.jobs.job import Job
from sweepgrad.jobs.lane import Lane
from sweepgrad.jobs.rounds import ranks_of
from sweepgrad.jobs.schedule import Need, Room, Ticket
from sweepgrad.jobs.signals import Signals
from sweepgrad.spec import machine

PAUSE_S = 0.2  # between checks for a signal
SURVEY_S = 120  # for CUDA to start on every GPU


class Needs:
    def __init__(self, job: Job, plan: Plan, signals: Signals, cells: Sequence[str]) -> None:
        assert job.local is not None
        self.job, self.store, self.plan = job, job.store, plan
        self.alone = set(job.state().get("alone", ()))  # cells that came to grief beside another
        self.has_run: set[str] = set()  # the scripts that have run to their end
        self._places = {cell: place for place, cell in enumerate(cells)}

        cores, asked = machine.cores(), job.local["cells_at_once"]
        # Probes and evaluations do less when an allocation fails, which must not depend on a neighbour.
        at_once = 1 if machine.refuses_allocations() else min(cores if asked == "auto" else asked, cores, len(cells))
        may_use_gpus = at_once > 1 and any(plan.entries[cell].settings.device != "cpu" for cell in cells)
        self._gpus = self._survey(signals, bool(plan.entries[cells[0]].settings.script)) if may_use_gpus else None
        shown = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = tuple(shown.split(",")[index].strip() if shown else str(index) for index in self._gpus or ())
        self.room = Room(at_once, cores, cores, names)  # with memory left aside
        self._sociable = schedule.sociable(filter(None, map(self._need, cells)), self.room)

    def ticket(self, cell: str) -> Ticket:
        entry, need = self.plan.entries[cell], self._need(cell)
        keys, ranks = entry.settings, ranks_of(cell, entry)
        shared = [keys.task, keys.task_args, keys.seed, keys.effective_batch, keys.micro_batch, keys.accum_steps]
        layout = json.dumps([*shared, keys.num_workers], sort_keys=True)
        beside = need in self._sociable and not self._is_risky(cell)
        return Ticket(cell, self._places[cell], ranks, layout, need if beside else None)

    def _need(self, cell: str) -> Need | None:
        keys = self.plan.entries[cell].settings
        gpus = 0 if keys.device == "cpu" or self._gpus is None else keys.world_size
        if not set(range(gpus)) <= set(self._gpus or ()):  # Alone it would have the first GPUs, which are not alike.
            return None
        if keys.script and (gpus or keys.files == "in_place"):  # A script may choose its GPUs itself.
            return None
        return Need(keys.world_size, keys.world_size * (self.job.threads + keys.num_workers), gpus)

    def _is_risky(self, cell: str) -> bool:
        entry, folder = self.plan.entries[cell], self.store.cell(cell)
        if entry.settings.script:  # Its first run also fills the caches that all runs share.
            return cell in self.alone or entry.source not in self.has_run
        return cell in self.alone or folder.fit_file.exists() or folder.too_large_file.exists()

    def _survey(self, signals: Signals, script: bool) -> list[int] | None:
        """In a lane, since the supervisor must not start CUDA."""
        import_torch(self.job.threads, script)
        import torch

        from sweepgrad.runtime import hardware

        if not (torch.version.cuda or torch.version.hip):
            return None
        lane, deadline = Lane(lambda _: [hardware.interchangeable()]), time.monotonic() + SURVEY_S
        try:
            while not lane.connection.poll(PAUSE_S) and time.monotonic() < deadline:
                signals.check()
            return found[0] if isinstance(found := lane.receive(), list) else []
        finally:
            lane.close()
