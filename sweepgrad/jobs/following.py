"""Follow a round's ranks until they end, fail or hang."""

import signal
import time
from collections.abc import Callable
from dataclasses import dataclass

from sweepgrad.folder.files import Json
from sweepgrad.folder.round import Round
from sweepgrad.jobs import failures, slurm
from sweepgrad.jobs.failures import Failure
from sweepgrad.jobs.forked import Forked
from sweepgrad.jobs.hangs import Hangs
from sweepgrad.jobs.job import Job
from sweepgrad.jobs.output import Output
from sweepgrad.jobs.signals import GRACE_S, Signals
from sweepgrad.jobs.usage import Usage
from sweepgrad.spec import machine
from sweepgrad.spec.cell import Cell
from sweepgrad.spec.values import size

STARTING_S = 60  # added to the hang timeout while ranks are still importing
LEAVING_S = 5  # the time that a script's ranks get to exit, once all are done
STACKS_S, STACKS_ON_SLURM_S = 0.5, 2  # for hung ranks to write their stacks
CHECK_S = 0.5  # between checks on the heartbeats
MEMORY_CHECK_S = 0.1
LEAST_FREE = 2**29  # bytes. Ranks take about half as much between two checks.


@dataclass(frozen=True)
class Following:
    job: Job
    signals: Signals
    usage: Usage
    output: Output
    now_and_then: Callable[[], None]

    def to_the_end(
        self, ranks: Forked | slurm.Step, round: Round, settings: Cell, patience: float, ran_any: bool
    ) -> Failure | None:
        """`ran_any`: this job has finished a round before."""
        heartbeats: dict[int, Json] = {}
        copied = 0  # how often a tracer has said that it is copying a file
        checked = heard = time.monotonic()
        hangs = Hangs(round, settings.world_size)
        watches_memory = bool(settings.script) and isinstance(ranks, Forked)
        while (code := ranks.poll()) is None:
            ranks.wait(MEMORY_CHECK_S if watches_memory else CHECK_S)
            if watches_memory and (failure := _about_to_run_out(ranks, round)):
                return failure
            now = time.monotonic()
            self.signals.check(grace=GRACE_S if self.job.slurm else 0)
            if now - checked < CHECK_S:
                continue
            checked = now
            self.usage.sample()
            self.output.pass_on()
            self.now_and_then()
            if settings.is_plain and settings.resume_with is not None:  # Once preempted, it may still save itself.
                if self.signals.out_of_time:
                    return None
            elif self.signals.out_of_time or self.signals.terminated_at:
                if settings.script and ran_any:  # It cannot checkpoint, so it starts again in the next job.
                    return None
                round.pause_file.touch()
            latest = round.read("pulse"), len(round.notes("copying"))
            if latest != (heartbeats, copied):
                (heartbeats, copied), heard = latest, now
            elif now - heard > LEAVING_S and len(round.read("done")) == settings.world_size:
                return None
            elif failure := hangs.look(quiet=now - heard):
                return failure
            elif now - heard > patience + STARTING_S * (len(heartbeats) < settings.world_size):
                ranks.signal(signal.SIGUSR1)
                time.sleep(STACKS_ON_SLURM_S if self.job.slurm else STACKS_S)
                return hangs.timed_out(patience)
        return hangs.explain(failures.first_failure(round, self.job.log)) if code else None


def _about_to_run_out(ranks: Forked | slurm.Step, round: Round) -> Failure | None:
    """The kernel would kill some process, and perhaps another of the user's."""
    if not isinstance(ranks, Forked) or (free := machine.free_memory()) > LEAST_FREE:
        return None
    held = sum(map(machine.memory_under, ranks.pids.values()))
    if held < 2 * LEAST_FREE:  # The machine was nearly full without them.
        return None
    text = f"The ranks were stopped as they ran out of memory: they held {size(held)}, and {size(free)} was left."
    return Failure(round.read("pulse").get(0, {}).get("cell"), None, text, killed=True)
