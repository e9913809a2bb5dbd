"""Programs that only start another: Slurm's, MPI's and those that choose an environment. Each returns that command."""

import os
import re
import shlex
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

from sweepgrad.sandbox.shell.telling import TASKS

Words = list[str]
SLURM_SWITCHES = (
    "l u v Q K k O s E H I X Z label unbuffered exclusive overlap exact pty kill-on-bad-exit verbose quiet overcommit "
    "oversubscribe preserve-env no-kill requeue no-requeue parsable hold contiguous use-min-nodes spread-job nice "
    "get-user-env immediate container-mount-home no-container-mount-home container-remap-root container-writable"
)
SLURM_LETTERS = {"N": "nodes", "n": "ntasks", "G": "gpus", "J": "job-name", "D": "chdir", "c": "cpus-per-task"}
SLURM_LETTERS |= {"a": "array", "tasks-per-node": "ntasks-per-node"}
MPI_SWITCHES = (
    "allow-run-as-root oversubscribe tag-output timestamp-output display-map display-allocation report-bindings "
    "use-hwthread-cpus merge-stderr-to-stdout nooversubscribe pernode v verbose q quiet l prepend-rank "
    "genvall envall"
)
UV_SWITCHES = (
    "m module s script all-extras all-groups all-packages no-dev only-dev no-default-groups no-editable exact isolated "
    "active no-sync locked frozen no-project no-env-file offline n no-cache no-config no-progress q quiet v verbose "
    "U upgrade refresh reinstall native-tls preview no-build-isolation no-capture-output live-stream"
)
HOST = "localhost"


def split(words: Words, switches: str, pairs: str = "", joined: bool = False) -> tuple[dict[str, str], Words]:
    """Options and what follows them. `pairs` take two values, and if values may be `joined`, `-n2` is `-n 2`."""
    found = {}
    while words and words[0].startswith("-"):
        word, words = words[0], words[1:]
        if word == "--":
            break
        name, equals, value = word.lstrip("-").partition("=")
        if joined and not word.startswith("--") and word[2:]:
            name, value = word[1], word[2:]
        elif not (equals or name in switches.split() or name.startswith("no-")):
            count = 2 if name in pairs.split() else 1
            value, words = "=".join(words[:count]), words[count:]
        found[name] = value
    return found, words


def _slurm_options(words: Words, more_switches: str = "") -> tuple[dict[str, str], Words]:
    found, rest = split(words, f"{SLURM_SWITCHES} {more_switches}", joined=True)
    return {SLURM_LETTERS.get(name, name): value for name, value in found.items()}, rest


def _number(text: str | None) -> int:
    """Of `4`, `2-4` and `a100:4`. 0 for none."""
    found = re.match(r"\d+", (text or "").rpartition(":")[2])
    return int(found[0]) if found else 0


def _export(assignments: Words) -> None:
    os.environ.update(word.partition("=")[::2] for word in assignments if "=" in word)


def _allocate(given: dict[str, str]) -> None:
    """Sets the variables that Slurm would. Inside a job, what is not `given` stays."""
    known = os.environ if "SLURM_NNODES" in os.environ and os.environ.get(TASKS) else {}
    nodes = _number(given.get("nodes")) or _number(known.get("SLURM_NNODES")) or 1
    each = _number(given.get("ntasks-per-node")) or _number(known.get("SLURM_NTASKS_PER_NODE"))
    tasks = (
        _number(given.get("ntasks")) or each * nodes or ("nodes" not in given and _number(known.get("SLURM_NTASKS")))
    )
    tasks = tasks or nodes
    nodes = min(nodes, tasks)
    gres = next((_number(part) or 1 for part in given.get("gres", "").split(",") if part.startswith("gpu")), 0)
    gpus = gres or _number(given.get("gpus-per-node")) or _number(given.get("gpus")) // nodes
    gpus = gpus or _number(given.get("gpus-per-task")) * tasks // nodes
    variables = {
        **dict.fromkeys(("NNODES", "JOB_NUM_NODES"), nodes),
        **dict.fromkeys(("NTASKS", "NPROCS"), tasks),
        **dict.fromkeys(("JOB_ID", "JOBID"), 1),
        **dict.fromkeys(("JOB_NODELIST", "NODELIST"), ",".join([HOST] * nodes)),
        **dict.fromkeys(("PROCID", "LOCALID", "NODEID"), 0),
        "SUBMIT_DIR": known.get("SLURM_SUBMIT_DIR", os.getcwd()),
        "JOB_NAME": given.get("job-name") or known.get("SLURM_JOB_NAME", "job"),
        "NTASKS_PER_NODE": each or None,
        "CPUS_PER_TASK": given.get("cpus-per-task"),
        "GPUS_ON_NODE": gpus or None,
        "GPUS_PER_NODE": given.get("gpus-per-node"),
        "GPUS_PER_TASK": given.get("gpus-per-task"),
        "GPUS": given.get("gpus"),
        "ARRAY_TASK_ID": _number(given["array"].partition(":")[0]) if "array" in given else None,
    }
    os.environ.update({f"SLURM_{name}": str(value) for name, value in variables.items() if value is not None})
    _export(given.get("export", "").split(","))
    os.environ[TASKS] = "1"
    if gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(gpus)))
    if "chdir" in given:
        os.chdir(given["chdir"])


def sbatch(words: Words) -> Words:
    typed, job = _slurm_options(words, "W wait")
    if "wrap" in typed:
        _allocate(typed)
        return ["sh", "-c", typed["wrap"]]
    if not job:  # The job is piped in.
        Path("slurm-job").write_bytes(os.fdopen(0, "rb").read())
        job = ["slurm-job"]
    lines = Path(job[0]).read_text(errors="replace").splitlines()
    given: dict[str, str] = {}
    for line in lines:
        if line.startswith("#SBATCH"):
            given |= _slurm_options(shlex.split(line.removeprefix("#SBATCH"), comments=True), "W wait")[0]
        elif line.strip() and not line.lstrip().startswith("#"):  # Slurm reads no further.
            break
    file = os.path.abspath(job[0])
    os.environ.pop(TASKS, None)
    _allocate(given | typed)
    shell = lines[0][2:].split() if lines and lines[0].startswith("#!") else ["sh"]
    return [*shell, file, *job[1:]]


def salloc(words: Words) -> Words:
    given, command = _slurm_options(words)
    _allocate(given)
    return command


def srun(words: Words) -> Words:
    command = salloc(words)
    os.environ[TASKS] = os.environ["SLURM_NTASKS"]
    return command


def mpirun(words: Words) -> Words:
    given, command = split(words, MPI_SWITCHES, pairs="mca gmca genv env")
    _export([value for option, value in pairwise(words[: len(words) - len(command)]) if option == "-x"])
    tasks = next((given[name] for name in ("np", "n", "c", "num-proc", "N", "npernode", "ppn") if name in given), None)
    tasks = tasks or os.environ.get("SLURM_NTASKS", "2")
    os.environ.update({TASKS: tasks, "OMPI_COMM_WORLD_SIZE": tasks})
    os.environ.update(OMPI_COMM_WORLD_RANK="0", OMPI_COMM_WORLD_LOCAL_RANK="0")
    return command


def run_in_an_environment(words: Words) -> Words:
    """`uv run`, `poetry run` and the like. The project's .venv is used if it exists, and nothing is installed."""
    given, command = split(words[words.index("run") + 1 :], UV_SWITCHES)
    if "directory" in given:
        os.chdir(given["directory"])
    project = Path(given.get("project", ".")).absolute()
    root = next((folder for folder in (project, *project.parents) if (folder / "pyproject.toml").exists()), project)
    if "active" not in given and (root / ".venv/bin/python").exists():
        os.environ["PATH"] = f"{root}/.venv/bin{os.pathsep}{os.environ['PATH']}"
    if given.keys() & {"m", "module"}:
        return ["python", "-m", *command]
    return ["python", *command] if command[:1] and command[0].endswith(".py") else command


WRAPPERS: dict[str, Callable[[Words], Words]] = {
    "sbatch": sbatch,
    "salloc": salloc,
    "srun": srun,
    "mpirun": mpirun,
    "mpiexec": mpirun,
}
