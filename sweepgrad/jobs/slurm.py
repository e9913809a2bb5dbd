"""Slurm's own commands. None needs sacct."""

import contextlib
import getpass
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sweepgrad.folder.files import Json
from sweepgrad.folder.round import Round
from sweepgrad.jobs.job import Job
from sweepgrad.spec.environment import current

UNREACHABLE = re.compile(r"did not answer|Unable to contact|Socket timed out|Connection refused")

COMMAND_S = 60  # for one of Slurm's commands to answer or to end, on a busy cluster


class SlurmError(Exception):
    pass


@dataclass(frozen=True)
class Queued:
    id: str
    state: str
    reason: str
    cluster: str | None


def run(*command: str, stdin: str | None = None) -> str:
    # SQUEUE_STATES and the like, set in a user's profile, would hide jobs.
    environment = {name: value for name, value in current().items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        done = subprocess.run(
            command, input=stdin, capture_output=True, text=True, timeout=COMMAND_S, env=environment, check=False
        )
    except FileNotFoundError:
        raise SlurmError(f"{command[0]} is not on the PATH") from None
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{command[0]} did not answer within a minute") from None
    if done.returncode:
        raise SlurmError(" ".join(done.stderr.split()) or f"{command[0]} exited with {done.returncode}")
    return done.stdout


def _squeue(clusters: str | None, *flags: str) -> Iterator[tuple[str | None, str]]:
    """Each of the user's jobs, with its cluster if any were named."""
    cluster = None
    flags += (f"--clusters={clusters}",) if clusters else ()
    for line in run("squeue", "--noheader", "--all", f"--user={getpass.getuser()}", *flags).splitlines():
        if line.startswith("CLUSTER: "):
            cluster = line.split()[1]
        elif line:
            yield cluster or clusters, line


def has_jobs(clusters: str | None) -> bool:
    return any(_squeue(clusters, "--format=%i"))


def queued(jobs: Sequence[Job], states: str = "", inside: bool = False) -> dict[str, Queued]:
    """The jobs that Slurm still holds, by our name for them. A job that asks from `inside` is on its own cluster.

    They are found by their submission's unique name, so even one whose id was never written down is found.
    """
    places: dict[str | None, dict[tuple[str, str], str]] = defaultdict(dict)
    for job in jobs:
        if job.slurm:
            clusters = None if inside else job.slurm.get("clusters")
            places[clusters][job.slurm["name"], str(job.slurm["index"])] = job.name
    found = {}
    for clusters, own in places.items():
        names = ",".join(dict.fromkeys(name for name, _ in own))
        flags = ["--array", f"--name={names}", "--format=%j|%K|%i|%T|%r", *([f"--states={states}"] if states else [])]
        for cluster, line in _squeue(clusters, *flags):
            name, index, id, state, reason = line.split("|", 4)
            if ours := own.get((name, index if index.isdigit() else "0")):
                found[ours] = Queued(id, state, reason, cluster)
    return found


def cancel(jobs: Sequence[Job]) -> list[str]:
    """Returns the ids that were cancelled."""
    found = queued(jobs)
    for cluster in {entry.cluster for entry in found.values()}:  # On another cluster, an id is another job's.
        ids = [entry.id for entry in found.values() if entry.cluster == cluster]
        run("scancel", *([f"--clusters={cluster}"] if cluster else []), *ids)
    for job in jobs:
        if job.name in found:
            job.set_state(cancelled=True)
    return [entry.id for entry in found.values()]


def srun_command(terms: Json, round: str, tasks: int | None = None) -> list[str]:
    """That many `tasks` run on one node, however many the job has."""
    flags = ["--kill-on-bad-exit=1", "--unbuffered", "--export=ALL", *terms["srun"]]
    if tasks:
        flags += [
            "--nodes=1",
            f"--ntasks={tasks}",
            *([f"--ntasks-per-node={tasks}", "--overcommit"] if tasks > 1 else []),
        ]
    # A shell reads the user's own, as it does in the stock launcher's batch script.
    python = ["bash", "-c", f'exec {own} "$@"', "rank"] if (own := terms.get("python")) else [sys.executable]
    return ["srun", *flags, *python, "-P", "-u", "-m", "sweepgrad.jobs.rank", round]


class Step:
    """One srun inside the job: a task for each rank. It has the same methods as Forked."""

    def __init__(self, job: Job, round: Round, tasks: int | None) -> None:
        assert job.slurm is not None
        self.process = subprocess.Popen(srun_command(job.slurm, str(round.path), tasks), stdin=subprocess.DEVNULL)

    def poll(self) -> int | None:
        return self.process.poll()

    def wait(self, seconds: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)

    def signal(self, number: int) -> None:
        self.process.send_signal(number)

    def stop(self) -> None:
        self.process.terminate()  # srun answers SIGTERM by killing its tasks.
        try:
            self.process.wait(COMMAND_S)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
