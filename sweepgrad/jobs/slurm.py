"""Slurm's own commands. None needs sacct."""

import getpass
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from sweepgrad.folder.round import Round
from sweepgrad.jobs.job import Job


class SlurmError(Exception):
    pass


@dataclass(frozen=True)
class Queued:
    id: str
    state: str
    reason: str


def run(*command: str, stdin: str | None = None) -> str:
    # SQUEUE_STATES and the like, set in a user's profile, would hide jobs.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        done = subprocess.run(
            command, input=stdin, capture_output=True, text=True, timeout=60, env=environment, check=False
        )
    except FileNotFoundError:
        raise SlurmError(f"{command[0]} is not on the PATH") from None
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{command[0]} did not answer within a minute") from None
    if done.returncode:
        raise SlurmError(" ".join(done.stderr.split()) or f"{command[0]} exited with {done.returncode}")
    return done.stdout


def queued(jobs: Sequence[Job], states: str = "") -> dict[str, Queued]:
    """The jobs that Slurm still holds, by our name for them.

    They are found by their submission's unique name, so even one whose id was never written down is found.
    """
    places = {(job.slurm["name"], str(job.slurm["index"])): job.name for job in jobs if job.slurm}
    if not places:
        return {}
    names = ",".join(dict.fromkeys(name for name, _ in places))
    flags = [
        "--noheader",
        "--array",
        "--all",
        f"--user={getpass.getuser()}",
        f"--name={names}",
        "--format=%j|%K|%i|%T|%r",
    ]
    found = {}
    for line in run("squeue", *flags, *([f"--states={states}"] if states else [])).splitlines():
        name, index, *rest = line.split("|", 4)
        if job := places.get((name, index if index.isdigit() else "0")):
            found[job] = Queued(*rest)
    return found


def cancel(jobs: Sequence[Job]) -> list[str]:
    """Returns the ids that were cancelled."""
    found = queued(jobs)
    if found:
        run("scancel", *(entry.id for entry in found.values()))
    for job in jobs:
        if job.name in found:
            job.set_state(cancelled=True)
    return [entry.id for entry in found.values()]


class Step:
    """One srun inside the job: a task for each rank. It has the same methods as Forked."""

    def __init__(self, job: Job, round: Round, alone: bool) -> None:
        """`alone`: one task, however many the job has."""
        assert job.slurm is not None
        flags = ["--kill-on-bad-exit=1", "--unbuffered", "--export=ALL", *job.slurm["srun"]]
        flags += ["--nodes=1", "--ntasks=1"] if alone else []
        command = ["srun", *flags, sys.executable, "-P", "-u", "-m", "sweepgrad.jobs.rank", str(round.path)]
        self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL)

    def poll(self) -> int | None:
        return self.process.poll()

    def signal(self, number: int) -> None:
        self.process.send_signal(number)

    def stop(self) -> None:
        self.process.terminate()  # srun answers SIGTERM by killing its tasks.
        try:
            self.process.wait(60)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
