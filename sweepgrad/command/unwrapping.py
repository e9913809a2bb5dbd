"""From a shell script, a Slurm job or a program that starts a launcher, to the one launch that trains."""

import ast
import json
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

from sweepgrad.command import place
from sweepgrad.command.launcher import SOME_RANKS
from sweepgrad.command.rehearsal import Noted, Orders, Rehearsed
from sweepgrad.diagnosis.wording import listed
from sweepgrad.errors import BadInput
from sweepgrad.sandbox import support
from sweepgrad.sandbox.shell.telling import TASKS
from sweepgrad.secrets.hidden import Secrets
from sweepgrad.spec import launch, placeholders, source
from sweepgrad.spec.cell import Cell

STARTS_A_PROGRAM = re.compile(rb"subprocess|os\.(system|exec|spawn)|distributed\.run")
A_LAUNCHER = re.compile(r"(\S*/)?(torchrun|accelerate|deepspeed|mpirun|srun|sbatch)( |$)|.*distributed\.(run|launch)\b")
# A rank's own values take their place, if the first of their family is kept.
OF_A_TASK = re.compile(r"SLURM_(PROCID|LOCALID|NODEID|NTASKS.*|NPROCS|NNODES|JOB_NUM_NODES|.*NODELIST)|OMPI_COMM_.*")


class Unwrapping:
    def __init__(self, looks: Path, seconds: float, count_gpus: Callable[[], int], say: Callable[[str], None]) -> None:
        self.looks, self.seconds, self.count_gpus, self.say = looks, seconds, count_gpus, say
        self._done: dict[object, Cell] = {}

    def __call__(self, cell: Cell) -> Cell:
        """With its launch as `script`, and with that launch's folder, Python and files."""
        if (key := (cell.script, cell.workdir, cell.python, cell.launch, cell.files)) not in self._done:
            self._done[key] = self._unwrapped(cell)
        own = ("script", "workdir", "python", "prepared", "launch")
        return replace(cell, **{name: getattr(self._done[key], name) for name in own})

    def _unwrapped(self, typed: Cell) -> Cell:
        cell = place.separated(typed)
        if launch.needs_a_shell(cell.script or "", cell.workdir):
            if why := support.why_unprotected():
                raise BadInput(
                    f"A shell script is only run where your files can be protected, and here {why}. Give the line in "
                    "it that starts the training."
                )
            self.say("Running the command up to its launch. Nothing is really written or submitted.")
            return self._launch_of(cell, self._rehearse(cell, launch.for_a_shell(cell.script or "", cell.workdir)))
        if cell.is_pasted and _may_start_a_launcher(cell) and not support.why_unprotected():
            self.say("Running the program, to see whether it starts a launcher.")
            text = shlex.join(
                [*(f"{name}={value}" for name, value in cell.variables().items()), "python", *cell.command()]
            )
            found = self._rehearse(cell, text)
            if any(launch.program(one.words)[0] or TASKS in one.variables for one in found.launches):
                return self._launch_of(cell, found)
        if cell.launch not in (None, 1):
            raise BadInput(f"launch={cell.launch}, but the command is one launch. Leave it out.")
        return replace(cell, launch=None)

    def _rehearse(self, cell: Cell, text: str) -> Rehearsed:
        gpus = cell.world_size if cell.world_size > 1 else max(self.count_gpus(), SOME_RANKS)
        orders = json.dumps(asdict(Orders(vars(cell), text, str(self.looks), gpus, self.seconds)))
        command, pipe = [sys.executable, "-P", "-m", "sweepgrad.command.rehearsal"], subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True) as process:
            try:
                answer, error = process.communicate(orders)
            except BaseException:
                process.terminate()
                process.wait()
                raise
        if process.returncode:
            raise BadInput(f"The command could not be run up to its launch: {error.strip()}")
        found = json.loads(answer)
        return Rehearsed(**found | {"launches": [Noted(**one) for one in found["launches"]]})

    def _launch_of(self, cell: Cell, found: Rehearsed) -> Cell:
        noted = _chosen(cell, found)
        workdir = None if noted.folder == os.getcwd() else os.path.relpath(noted.folder)
        text = placeholders.join(_as_a_command(noted, found.made))
        lines = [f"It launches{f' in {workdir}' if workdir else ''}: {_shown(noted)}"]
        if found.left_out:
            lines.append(f"Calls of {listed(sorted(set(found.left_out)))} were left out.")
        if found.ended and not cell.launch:
            lines.append(f"After that it {found.ended}, so a later launch may have been missed.")
        if cell.files == "in_place":
            lines.append("Only this launch is run. Any step that follows it is left to you.")
        self.say("\n  ".join(lines))
        if found.prepared and cell.files == "in_place":
            raise BadInput(
                "files=in_place would run the launch without the files that the command makes before it. Do those "
                "steps yourself, and give the launch alone."
            )
        return place.separated(
            replace(cell, script=text, workdir=workdir, python=None, prepared=found.prepared, launch=None)
        )


def _chosen(cell: Cell, found: Rehearsed) -> Noted:
    count = len(found.launches)
    if not count or (found.ended and count < (cell.launch or 1)):
        output = f" Its last output:\n{found.output}" if found.output else ""
        which = f"launch {cell.launch}" if count else "any training"
        raise BadInput(
            f"The command {found.ended or 'ended'} before it started {which}. Mend that, or give the line that starts "
            f"the training. hang_timeout_s is how long it may take.{output}"
        )
    if cell.launch == count or (cell.launch is None and count == 1):
        return found.launches[-1]
    lines = [f"  {number}  {_shown(one)}" for number, one in enumerate(found.launches, 1)]
    raise BadInput("\n".join(["Pick one of the command's launches, as with --launch 1 (launch=1 in a sweep):", *lines]))


def _shown(noted: Noted) -> str:
    tasks = int(noted.variables.get(TASKS, 1))
    text = shlex.join([os.path.basename(noted.words[0]), *noted.words[1:]]) + (
        f"  ({tasks} tasks)" if tasks > 1 else ""
    )
    return Secrets({}, [noted.variables, {"script": text}]).message(text)


def _as_a_command(noted: Noted, made: dict[str, str]) -> list[str]:
    """Tasks of srun or mpirun, and ranks that a loop starts, become torchrun's."""
    variables = {name: value for name, value in noted.variables.items() if not OF_A_TASK.fullmatch(name)}
    tasks = max(int(variables.pop(TASKS, 1)), int(variables.get("WORLD_SIZE", 1)) if "RANK" in variables else 1)
    variables = {name: value for name, value in variables.items() if name not in launch.SET_BY_SWEEPGRAD}
    program, *words = (_where_it_lies(word, noted.folder, made) for word in noted.words)
    if os.path.basename(os.path.dirname(program)) == "missing":
        program = os.path.basename(program)
    words = [program, *words]
    if launch.program(words)[0] is None:
        if not launch.PYTHON.fullmatch(program):
            beside = Path(program).with_name("python")
            words = [str(beside) if beside.exists() else "python", *words]
        if tasks > 1:
            family = next((name for name in reversed(launch.OF_A_RANK) if name in noted.variables), None)
            variables |= {family: "0"} if family else {}
            run = ["-m", "torch.distributed.run", "--nproc_per_node", str(tasks)]
            words = [words[0], *run, *launch.without_python(words)]
    return [*(f"{name}={value}" for name, value in variables.items()), *words]


def _where_it_lies(word: str, folder: str, made: dict[str, str]) -> str:
    """sweepgrad itself has to read a script or a config file, and does not see what only the sandbox has."""
    before, equals, name = word.rpartition("=")
    if name in made:
        return before + equals + made[name]
    is_in_a_new_folder = not os.path.isdir(folder) and word.endswith(".py")
    return os.path.normpath(os.path.join(folder, word)) if is_in_a_new_folder else word


def _may_start_a_launcher(cell: Cell) -> bool:
    if launch.program(cell.words())[0] or cell.placeholders:
        return False
    files = source.own_files(found := source.locate(cell))
    if source.is_library_file(found.path):
        return True
    trees = (source.parse(path) for path in files if STARTS_A_PROGRAM.search(path.read_bytes()))
    for node in (node for tree in trees if tree for node in ast.walk(tree)):
        is_an_import = isinstance(node, ast.Import | ast.ImportFrom) and "distributed.run" in ast.unparse(node)
        if is_an_import or (isinstance(node, ast.Constant) and A_LAUNCHER.match(str(node.value))):
            return True
    return False
