"""Is this machine, or this cluster, ready? A tiny sweep with a known answer runs there, and each part is judged."""

import contextlib
import importlib.metadata
import platform
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from sweepgrad import tracking
from sweepgrad.analysis.reader import Reader
from sweepgrad.driver import control, gpus, sweep
from sweepgrad.errors import BadInput
from sweepgrad.folder.files import Json, read_json
from sweepgrad.folder.round import Survey
from sweepgrad.folder.store import Store
from sweepgrad.jobs import slurm
from sweepgrad.jobs.job import load_jobs
from sweepgrad.report.formats import error as small
from sweepgrad.report.formats import short
from sweepgrad.report.progress import Progress
from sweepgrad.report.table import Activities, outcome
from sweepgrad.results import CellResult
from sweepgrad.sandbox import support
from sweepgrad.spec.cell import CHECKUP, Cell
from sweepgrad.spec.keys import overrides
from sweepgrad.spec.launchers import SlurmKeys
from sweepgrad.spec.request import Options, Request
from sweepgrad.spec.values import counted
from sweepgrad.spec.version import VERSION

LIBRARIES = ("torch", "hydra-core", "submitit", "wandb")
HANG_S = 30
LINK_ADVICE = (
    "Run it again with +hydra.job.env_set.NCCL_DEBUG=INFO, and read the logs. Between nodes, name the network with "
    "NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME. Within one, try NCCL_P2P_DISABLE=1."
)


@dataclass(frozen=True)
class Point:
    state: Literal["ok", "note", "FAIL", "not run"]
    name: str
    text: str = ""
    fix: str | None = None


class _StillQueued(Exception):
    pass


class _Deadline(Progress):
    """Shows nothing, and ends the wait for jobs that have not started."""

    until: float

    def update(self, activity: Callable[[], Activities], force: bool = False) -> None:
        if time.monotonic() > self.until and not force:
            doing = activity().values()
            if waiting := {what.text for what in doing if not what.running} - {"queued", "starting"}:
                raise _StillQueued(", ".join(sorted(waiting)))
            self.until = time.monotonic() + 1


def versions() -> str:
    libraries = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in LIBRARIES)
    return f"sweepgrad {VERSION}, Python {platform.python_version()}, {libraries}, {platform.platform()}"


class Checkup:
    def __init__(self, asked: Request, wait_s: float) -> None:
        """`asked` gives the launcher, `world_size`, `device`, W&B's keys and the folder."""
        given = asked.cells[0]
        flags = [f"{key}=true" for key in ("detach", "strict") if getattr(asked.options, key)]
        if lines := overrides(replace(given, world_size=1, device="auto")) + flags:
            raise BadInput(
                f"{lines[0]}: doctor runs cells of its own. It takes world_size, device, wandb.* and hydra.*."
            )
        self.asked, self.wait_s, self.store = asked, wait_s, Store(asked.folder)
        if self.store.plan_file.exists():
            raise BadInput(
                f"hydra.sweep.dir={asked.folder} holds a sweep, and doctor makes its own. Give a new folder."
            )
        self.on_slurm = isinstance(asked.launcher, SlurmKeys)
        on_gpus = 0 if self.on_slurm or given.device == "cpu" else gpus.count()
        self.ranks = given.world_size if given.world_size > 1 else max(2, on_gpus)
        self.device, self.notes = given.device, self.store.cells / "checkup"
        self.warnings: list[str] = []
        self.wandb = tracking.resolve(asked.options.wandb, self.warnings.append)

    def run(self) -> Iterator[Point]:
        if stop := self._sweep():
            yield stop
            yield from (Point("not run", name) for name in ("GPUs", "all-reduce", "good cell", "bad cell", "W&B"))
            return
        results = Reader(self.store).results()
        good, bad = results.cells
        ranks = [read_json(self.notes / f"{rank}-of-{self.ranks}.json") for rank in range(self.ranks)]
        found = [rank for rank in ranks if rank]
        started = any(job.state() for job in load_jobs(self.store))
        if self.on_slurm:
            yield self._slurm(good, started)
        problems = [survey.problem for survey in self._surveys() if survey.problem]  # They get a point of their own.
        yield from (Point("note", "settings", text) for text in self.warnings if not text.endswith(tuple(problems)))
        if not started:
            return
        yield (hardware := self._gpus(good, found))
        if hardware.state == "FAIL" and good.error:
            yield from (Point("not run", name) for name in ("all-reduce", "folder", "good cell", "bad cell"))
        else:
            yield self._all_reduce(good, found)
            yield self._folder(found)
            yield _known("good cell", good, "equivalent")
            yield _known("bad cell", bad, "differs: ranks_not_synced")
        yield self._protection()
        yield self._wandb(found)

    def request(self) -> Request:
        server = tracking.server() if self.on_slurm and self.wandb["mode"] == "online" else None
        good = Cell(
            task=CHECKUP,
            task_args={"notes": str(self.notes), "server": server},
            world_size=self.ranks,
            accum_steps=2,
            amp="fp16",
            effective_batch=16 * self.ranks,
            steps=3,
            # Locally device=cuda is refused with no GPU, before the ranks could find out why there is none.
            device="auto" if self.device == "cuda" and not self.on_slurm else self.device,
        )
        options = self.asked.options
        wandb = replace(options.wandb, mode="disabled" if self.wandb["mode"] == "disabled" else "offline")
        patience = HANG_S if options.hang_timeout_s == Options().hang_timeout_s else options.hang_timeout_s
        launcher = self.asked.launcher
        if isinstance(launcher, SlurmKeys):  # A short job starts sooner.
            launcher = replace(launcher, timeout_min=min(launcher.timeout_min, 10))
        cells = [good, replace(good, sync="never")]
        options = Options(hang_timeout_s=patience, wandb=wandb, dry_run=options.dry_run)
        return replace(self.asked, cells=cells, options=options, launcher=launcher)

    def _sweep(self) -> Point | None:
        """What kept it from running to its end, if anything."""

        def progress(reader: Reader) -> Progress:
            watch = _Deadline(reader, lambda _: None, None)
            watch.until = time.monotonic() + self.wait_s
            return watch

        name = "Slurm" if self.on_slurm else "machine"
        try:
            sweep.run(self.request(), sweep.Listener(lambda _: None, self.warnings.append, progress))
        except BadInput as error:
            text, _, fix = str(error).partition("\n")
            return Point("FAIL", "folder" if text.startswith("hydra.sweep.dir") else name, text, fix or None)
        except _StillQueued as why:
            text = f"It took the jobs, but after {self.wait_s:g} s they were still {why}. They have been cancelled."
            return Point("FAIL", name, text, "Give it longer with --wait 1800, or name a debug partition.")
        finally:
            if self.store.plan_file.exists():
                with contextlib.suppress(slurm.SlurmError):
                    control.cancel(self.store, self.warnings.append)
        return None

    def _slurm(self, cell: CellResult, started: bool) -> Point:
        if not started:
            fix = (
                "The nodes must see this folder and this Python. Run it from a shared file system, and check "
                "hydra.launcher.setup."
            )
            return Point("FAIL", "Slurm", _trouble(cell), fix)
        version = "Slurm"
        with contextlib.suppress(slurm.SlurmError):
            version = slurm.run("sbatch", "--version").strip()
        return Point("ok", "Slurm", f"{version} took the jobs, and started them.")

    def _surveys(self) -> list[Survey]:
        return [survey for job in load_jobs(self.store) for survey in job.surveys()]

    def _gpus(self, cell: CellResult, found: list[Json]) -> Point:
        surveys = self._surveys()
        if survey := next((survey for survey in surveys if survey.problem), None):
            if survey.unused or cell.error or self.device == "cuda":
                what, _, fix = str(survey.problem).partition(". ")
                fix = fix or "Install a build of torch for CUDA, on nodes whose GPUs nvidia-smi lists."
                return Point("FAIL", "GPUs", f"{what.rstrip('.')}.", f"{fix} For CPUs, use device=cpu.")
            return Point("note", "GPUs", f"{survey.problem} Cells run on CPUs, which stand in for a script's GPUs.")
        if self.device == "cpu":
            return Point("note", "GPUs", "None was tried, since device=cpu.")
        if not surveys:
            return Point("not run", "GPUs")
        kinds = dict.fromkeys(rank["gpu"] for rank in found) or dict.fromkeys(surveys[0].names)
        return Point("ok", "GPUs", f"Kernels run on {'; '.join(kinds)}.")

    def _all_reduce(self, cell: CellResult, found: list[Json]) -> Point:
        if len(found) < self.ranks:
            fix = LINK_ADVICE
            if cell.error and cell.error.rank is None and "could not start" in cell.error.exception:
                fix = "Check hydra.launcher.srun_args and setup. A hydra.launcher.python needs this sweepgrad too."
            return Point("FAIL", "all-reduce", _trouble(cell), fix)
        if not all(rank["sum_is_right"] for rank in found):
            fix = "The link between the ranks loses data. Try NCCL_P2P_DISABLE=1, and tell your site."
            return Point("FAIL", "all-reduce", "The sum over the ranks was wrong.", fix)
        nodes, first = len({rank["node"] for rank in found}), found[0]
        backend = f"NCCL {first['nccl']}" if cell.backend == "nccl" else f"gloo on {first['interface']}"
        milliseconds = 1000 * max(rank["seconds"] for rank in found)
        text = f"{self.ranks} ranks on {counted(nodes, 'node')}, with {backend}: 4 MiB in {milliseconds:.0f} ms."
        if self.on_slurm and nodes == 1:
            text += " To try the network between nodes, add hydra.launcher.ranks_per_node=1."
        return Point("ok", "all-reduce", text)

    def _folder(self, found: list[Json]) -> Point:
        if len(found) < self.ranks:
            return Point("not run", "folder")
        free = shutil.disk_usage(self.store.path).free / 2**30
        text = f"Every rank read and wrote {short(self.store.path.parent)}, which has {free:,.1f} GiB free."
        if free < 1:
            return Point("note", "folder", text, "Checkpoints need more: choose another hydra.sweep.dir.")
        return Point("ok", "folder", text)

    def _protection(self) -> Point:
        """Of the machine that the job ran on."""
        found = next(filter(None, (job.state().get("protection") for job in load_jobs(self.store))), None)
        if found is None:
            return Point("not run", "protection")
        if found["unprotected"]:
            return Point("note", "protection", f"Tasks run, but no script: {found['unprotected']}.", support.WITHOUT)
        text = "A script's writes are redirected and its uploads held back, with ptrace and seccomp."
        if found["landlock"]:
            return Point("ok", "protection", f"{text} Landlock (version {found['landlock']}) guards the files too.")
        fix = "Nothing is needed. For that second guard, use Linux 5.13 or later with Landlock enabled."
        return Point("note", "protection", f"{text} There is no Landlock here to guard the files too.", fix)

    def _wandb(self, found: list[Json]) -> Point:
        if self.wandb["mode"] == "disabled":
            return Point("note", "W&B", "It is disabled.")
        if missing := tracking.missing(self.store):
            fix = "Read jobs/wandb.log in the folder. To do without W&B, use wandb.mode=disabled."
            return Point("FAIL", "W&B", f"The SDK failed to write {counted(missing, 'offline run')}.", fix)
        if self.wandb["mode"] == "offline":
            return Point("note", "W&B", "Runs are written offline. To publish them, run `wandb login`.")
        server, later = tracking.server(), "use wandb.mode=offline, and later `sweepgrad sync DIR`."
        if problem := tracking.try_server(self.store):
            fix = f"Run `wandb login --relogin`, and check WANDB_BASE_URL and HTTPS_PROXY. Or {later}"
            return Point("FAIL", "W&B", f"{server} did not let this machine in ({problem}).", fix)
        if found and (problem := found[0].get("server_error")):
            fix = f"Set HTTPS_PROXY in hydra.launcher.setup. Or {later}"
            return Point("FAIL", "W&B", f"The compute node cannot reach {server} ({problem}).", fix)
        return Point("ok", "W&B", f"{server} takes your key. No run was made there.")


def _known(name: str, cell: CellResult, wanted: str) -> Point:
    if cell.error or cell.verdict is None:
        return Point("FAIL", name, _trouble(cell), "Mend any failure above. If there is none, report this output.")
    figures = ""
    if cell.grad_error is not None and cell.tolerance is not None:
        figures = f" (gradient error {small(cell.grad_error)}, limit {small(cell.tolerance)})"
    if outcome(cell, {}) == wanted:
        return Point("ok", name, f"{wanted}, as it should be{figures}.")
    text = f"{outcome(cell, {})}{figures}, where it should be {wanted}. {cell.reason or ''}".strip()
    return Point("FAIL", name, text, "Trust no verdict on this hardware, and report this output.")


def _trouble(cell: CellResult) -> str:
    if cell.error is None:
        return "The job was stopped before the cell had ended."
    return "\n".join([cell.error.exception, *cell.error.traceback.splitlines()[-6:]])
