"""A script's libraries are imported once, ahead of its runs, and it cannot tell. A made-up `peft` is the library."""

import json
import os
import signal
import subprocess
import textwrap

import pytest
from driving import command, marked_processes, sweep, wait_for

LOOP = """
import json, torch, torch.distributed as dist
print("SEEN", json.dumps(seen))
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    optimizer.zero_grad()
    model(torch.ones(4, 2)).sum().backward()
    optimizer.step()
"""
READS_A_VARIABLE = "import os\nMODE = os.environ.get('PEFT_MODE')"


class Audit:
    def __init__(self, folder, library, script, files=None, before="", keys=()):
        self.folder, self.installed = folder / "project", folder / "site-packages"
        self.library = self.installed / "peft" / "__init__.py"
        self.keys = [f'script="{before} train.py"', "world_size=2", "steps=2", "reference=none", *keys]
        texts = {"train.py": textwrap.dedent(script) + LOOP, self.library: f"print('IMPORTED')\n{library}"}
        for name, text in (texts | (files or {})).items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(text)
        self.run()

    def run(self):
        done = sweep(self.folder / "sweep", *self.keys, env={"PYTHONPATH": str(self.installed)})
        (self.cell,) = done.cells
        self.said = done.done.stdout
        logs = [(done.path(self.cell) / f"rank{rank}.log").read_text() for rank in (0, 1)]
        self.seen = [json.loads(log.rpartition("SEEN ")[2].splitlines()[0]) for log in logs]
        self.ranks_imported = any("IMPORTED" in log for log in logs)
        self.job_log = "".join(path.read_text() for path in done.folder.glob("jobs/*/supervisor.log"))
        self.inputs = json.loads((done.path(self.cell) / "inputs.json").read_text())


def test_ranks_share_one_import_that_saw_their_variables_patches_and_gpus(tmp_path):
    library = """
import atexit, functools, os, sys, torch
from torch import ones
from torch.cuda import device_count
from torch.nn.utils import clip_grad_value_

VARIABLES = [os.environ.get(name) for name in ("OF_THE_COMMAND", "OF_THE_SCRIPT", "WANDB_MODE", "HF_HUB_DISABLE_XET")]
HAS_A_GPU, CONSTANT = torch.cuda.is_available() and bool(torch.version.cuda), torch.zeros(1)
TABLE, LIST, PARTIAL = {"zeros": torch.zeros}, [torch.zeros], functools.partial(torch.zeros, 1)
SET = {torch.zeros}
os.environ["PEFT_WAS_HERE"] = "yes"
atexit.register(print, "GOODBYE")

class Maker:
    make = staticmethod(torch.zeros)

def by_default(make=torch.zeros):
    return make

def enclosing(make):
    return lambda: make

ENCLOSED = enclosing(torch.zeros)
"""
    script = """
        import os
        os.environ["OF_THE_SCRIPT"] = "b"
        assert "PEFT_WAS_HERE" not in os.environ
        import peft, torch
        makers = [peft.ones, peft.TABLE["zeros"], peft.LIST[0], peft.PARTIAL, peft.Maker.make, peft.by_default()]
        devices = {make(1, device="cuda").device.type for make in [*makers, *peft.SET, peft.ENCLOSED()]}
        seen = [peft.VARIABLES, peft.HAS_A_GPU, peft.device_count(), [*devices], peft.CONSTANT.device.type]
        seen += [peft.clip_grad_value_ is torch.nn.utils.clip_grad_value_, os.environ["PEFT_WAS_HERE"]]
    """
    audit = Audit(tmp_path, library, script, before="OF_THE_COMMAND=a")
    assert audit.seen == [[["a", "b", "disabled", "1"], True, 2, ["cuda"], "cpu", True, "yes"]] * 2
    assert audit.job_log.count("IMPORTED") == 1 and not audit.ranks_imported
    assert "GOODBYE" in (audit.folder / "sweep" / "cells" / audit.cell["id"] / "rank1.log").read_text()


def test_a_variable_that_only_a_run_shows_is_learnt(tmp_path):
    script = "import os\nos.environ.update(PEFT_MODE='fast')\nimport peft\nseen = peft.MODE"
    audit = Audit(tmp_path, READS_A_VARIABLE, script)
    assert audit.seen == ["fast", "fast"] and audit.job_log.count("IMPORTED") == 2 and not audit.ranks_imported


def test_a_variable_that_is_set_after_the_import_is_too_late(tmp_path):
    audit = Audit(tmp_path, READS_A_VARIABLE, "import os, peft\nos.environ['PEFT_MODE'] = 'fast'\nseen = peft.MODE")
    assert audit.seen == [None, None] and not audit.ranks_imported


LAZY = "import importlib\ndef __getattr__(name):\n    return getattr(importlib.import_module('peft.inner'), name)"
WALKS = "import os\nMODE = [value for name, value in os.environ.items() if name.startswith('PEFT_')]"
OPTIONAL = "try:\n    from peft_plugin import MODE\nexcept ImportError:\n    MODE = None"
FROM_A_FILE = "import os\nMODE = open('peft.cfg').read() if os.path.exists('peft.cfg') else None"
BY_RANK = "import os\nos.environ['PEFT_MODE'] = os.environ['RANK']\nimport peft\nseen = peft.MODE"
PLAIN = "import peft\nseen = peft.MODE"
UNLIKE = {
    "rank": ("import os\nMODE = os.environ.get('RANK')", PLAIN, {}, ["0", "1"]),
    "variable_of_each_rank": (READS_A_VARIABLE, BY_RANK, {}, ["0", "1"]),
    "all_variables": (WALKS, BY_RANK, {}, [["0"], ["1"]]),
    "number_of_gpus": ("import torch\nMODE = torch.cuda.device_count()", PLAIN, {}, [2, 2]),
    "own_module_that_it_finds": (OPTIONAL, PLAIN, {"peft_plugin.py": "MODE = 'own'"}, ["own"] * 2),
    "own_module_of_its_name": (
        "MODE = 'installed'",
        f"import sys\nsys.path.insert(0, 'vendor')\n{PLAIN}",
        {"vendor/peft.py": "print('IMPORTED')\nMODE = 'own'"},
        ["own"] * 2,
    ),
    "file_that_the_script_writes": (FROM_A_FILE, f"open('peft.cfg', 'a').close()\n{PLAIN}", {}, ["", ""]),
    "draw_after_the_seed": (
        "import random\nrandom.random()",
        "import random\nrandom.seed(0)\nimport peft\nseen = random.random() == random.Random(0).random()",
        {},
        [False, False],
    ),
    "patched_function_in_a_tuple": (
        "import torch\nMAKERS = (torch.ones,)",
        "import peft\nseen = peft.MAKERS[0](1, device='cuda').device.type",
        {},
        ["cuda"] * 2,
    ),
}


@pytest.mark.parametrize(
    "case",
    [name if name == "variable_of_each_rank" else pytest.param(name, marks=pytest.mark.thorough) for name in UNLIKE],
)
def test_each_rank_imports_for_itself_what_would_come_out_otherwise(tmp_path, case):
    library, script, files, seen = UNLIKE[case]
    audit = Audit(tmp_path, library, script, files)
    assert audit.seen == seen and audit.ranks_imported


@pytest.mark.thorough
def test_what_is_loaded_on_first_use_sees_the_variables_of_that_time(tmp_path):
    script = "import os, peft\nos.environ['PEFT_MODE'] = 'fast'\nseen = peft.MODE"
    audit = Audit(tmp_path, LAZY, script, {tmp_path / "site-packages/peft/inner.py": READS_A_VARIABLE})
    assert audit.seen == ["fast", "fast"]


def test_the_result_rests_on_the_files_that_the_import_read(tmp_path):
    audit = Audit(tmp_path, FROM_A_FILE, PLAIN, {"peft.cfg": "one"})
    assert {"peft.cfg", str(audit.library)} <= audit.inputs.keys() and not audit.ranks_imported
    (audit.folder / "peft.cfg").write_text("two")
    audit.run()
    assert audit.seen == ["two", "two"]


@pytest.mark.thorough
def test_an_import_that_writes_does_so_only_in_the_sandbox(tmp_path):
    audit = Audit(tmp_path, "MODE = open('notes.txt', 'w').write('new')", PLAIN, {"notes.txt": "mine"})
    assert audit.seen == [3, 3] and (audit.folder / "notes.txt").read_text() == "mine"
    assert "Each run imports peft for itself: its import wrote a file." in audit.job_log


@pytest.mark.thorough
def test_a_run_that_writes_in_place_is_never_started_twice(tmp_path):
    audit = Audit(tmp_path, "MODE = 1", PLAIN, keys=["files=in_place"])
    assert audit.ranks_imported and "IMPORTED" not in audit.job_log


@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.thorough)])
def test_no_process_outlives_an_audit_that_is_stopped_while_its_command_is_read(tmp_path, number):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "peft.py").touch()
    (tmp_path / "train.py").write_text("import peft, time\ntime.sleep(600)")
    variables = os.environ | {"PYTHONPATH": str(tmp_path / "site-packages"), "SWEEPGRAD_TEST_MARK": str(tmp_path)}
    words = command("audit", "--dir=sweep", "torchrun", "--nproc_per_node=2", "train.py")
    with subprocess.Popen(words, cwd=tmp_path, env=variables, stdout=subprocess.DEVNULL) as audit:
        wait_for(lambda: any(tmp_path.glob("sweep/cells/looks/cells/*/ledger1.jsonl")))
        audit.send_signal(number)
        assert audit.wait(30) in (130, -signal.SIGKILL)
    wait_for(lambda: not marked_processes(str(tmp_path)), seconds=10)
