"""`sweepgrad.run` up to the point where ranks would start, and `sweepgrad.load` on a finished folder."""

import functools
import gc
import importlib
import itertools
import json
import logging
import shlex
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from driving import ROOT, SCRIPTS
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

import sweepgrad
from sweepgrad.spec import environment


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def planned(**keys):
    return sweepgrad.run(dry_run=True, **keys).cells


def task(width=4, sizes=(), path=None):
    raise AssertionError("A dry run calls no task.")


def outer():
    def inner():
        pass

    return inner


@pytest.mark.parametrize(
    ("keys", "typed"),
    [
        ({"task": "digits", "world_size": [1, 2], "accum_steps": (1, 4)}, "task=digits world_size=1,2 accum_steps=1,4"),
        ({"seed": range(2), "lr": np.array([0.5, 0.25]), "amp": torch.bfloat16}, "seed=0,1 lr=0.5,0.25 amp=bf16"),
        ({"world_size": "1, 2", "wandb": False}, "world_size=1,2"),
        ({"AMP": False, "clip": None, "steps": OmegaConf.create([2, 3])}, "amp=off clip=none steps=2,3"),
        ({"task_args": {"width": np.int64(8)}}, "+task_args.width=8"),
        ({"task_args": [{"width": 8}, {"width": 16}]}, "+task_args.width=8,16"),
        ({"task_args.width": [8, 16]}, "+task_args.width=8,16"),
        ({"experiment": "Tour", "world_size": 2, "steps": 3}, "experiment=tour world_size=2 steps=3"),
        ({"task": ROOT / "examples" / "minimal.py"}, f"task={ROOT}/examples/minimal.py"),
    ],
)
def test_keywords_name_the_same_cells_as_a_command_and_as_the_one_that_is_shown(keys, typed, tmp_path, run):
    results = sweepgrad.run(dry_run=True, **keys)
    for arguments in (["-m", "--dry-run", *typed.split()], shlex.split(results.command)[3:]):
        _, out, error = run(*arguments)
        listed = [line.split()[0] for line in out.splitlines() if "  run  " in line]
        assert listed == list(dict.fromkeys(cell.id for cell in results.references + results.cells)), error
    assert {cell.verdict for cell in results.cells} == {None} and not any(tmp_path.iterdir())


def test_a_tasks_arguments_arrive_as_they_were_given():
    (cell,) = planned(task=task, task_args={"sizes": (1, 2), "path": Path("${HOME}/é,\\${x}")})
    assert cell.config.task == f"{__file__}:task"
    assert cell.config.task_args == {"sizes": [1, 2], "path": "${HOME}/é,\\${x}"}


def test_slurm_and_wandb_keys_have_python_spellings(caplog, run):
    caplog.set_level(logging.INFO, "sweepgrad")
    slurm = {"partition": "gpu", "setup": ["module load cuda"], "additional_parameters": {"mail_type": "END"}}
    (cell,) = planned(launcher="slurm", launcher_args=slurm, wandb={"mode": "off"}, wandb_project="p")
    assert all(line in caplog.text for line in ("--partition=gpu", "\nmodule load cuda", "--mail-type=END"))
    assert "--mail-type=END" in run("--dry-run", *shlex.split(cell.command)[3:])[1]


def test_the_callers_own_structured_configs_are_no_groups_of_a_sweep(monkeypatch):
    monkeypatch.setitem(ConfigStore.instance().repo, "optimizer", {})
    ConfigStore.instance().store("sgd", {"momentum": 0.9}, group="optimizer")
    assert planned(optimizer="sgd")[0].config.optimizer == "sgd"


def test_an_experiment_of_ones_own(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "mine.yaml").write_text("seed: [1, 2]\nsteps: ${seed}\ntask_args.width: 8\n")
    cells = planned(experiment="mine", config_dir=tmp_path, task_args={"dropout": 0.5})
    assert [(cell.config.steps, cell.config.task_args) for cell in cells] == [
        (steps, {"width": 8, "dropout": 0.5}) for steps in (1, 2)
    ]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"wrld_size": 2}, "Did you mean world_size?"),
        ({"learning_rate": 0.1}, "Did you mean lr?"),
        ({"amp": ["fp32", "fp8"]}, "amp=fp8 is not valid"),
        ({"world_size": []}, "has no values"),
        ({"world_size": object()}, "use a whole number"),
        ({"seed": range(10**12)}, "past the limit of 10,000 cells"),
        ({"seed": itertools.count()}, "past the limit of 10,000 cells"),
        ({"seed": range(101), "steps": range(1, 101)}, "101 seed x 100 steps"),
        ({"strict": [True, False]}, "cannot be swept"),
        ({"task": lambda: None}, "at the top level"),
        ({"task": outer()}, "at the top level"),
        ({"task": functools.partial(task, width=2)}, "Its arguments go in task_args"),
        ({"task": sweepgrad.Task(None, None, None)}, "that returns a sweepgrad.Task"),
        ({"task": torch.nn.Linear(1, 1)}, "that returns a sweepgrad.Task"),
        ({"task": task, "task_args": {"widht": 2}}, "Did you mean width?"),
        ({"task": task, "task_args": {"width": threading.Lock()}}, "keeps arguments as JSON"),
        ({"task": task, "task_args": {"sizes": {1: True}}}, "Use strings as a dict's keys"),
        ({"task": task, "width": 2}, "go in task_args"),
        ({"task": task, "script": "train.py"}, "runs only one"),
        ({"task_args": 3}, "set its entries"),
        ({"dir": 3}, "dir=3 is not valid"),
        ({"dir": "~no_such_user/x"}, "there is no user"),
        ({"wandb": {"mod": "offline"}}, "Did you mean wandb.mode?"),
        ({"launcher": "pbs"}, "choose from local, slurm"),
        ({"launcher_args": {"partition": "gpu"}}, "not a key of the local launcher"),
        ({"launcher": "slurm", "launcher_args": {"partiton": "gpu"}}, "Did you mean partition?"),
        ({"hydra.job.name": "x"}, "for the command line only"),
        ({"experiment": "tuor"}, "Did you mean tour?"),
        ({"config_dir": "nowhere"}, "there is no such folder"),
    ],
)
def test_bad_input_is_a_value_error_and_writes_nothing(keys, words, tmp_path):
    with pytest.raises(ValueError) as raised:
        sweepgrad.run(**keys)
    assert words in str(raised.value) and not any(tmp_path.iterdir())


SCRIPT = """
import sys, torch, sweepgrad, helper

WIDTH, DATA = {width}, torch.full((8, 2), {fill})

class Net(torch.nn.Linear):
    pass

def task():
    return sweepgrad.Task(lambda: Net(2, WIDTH), DATA, helper.loss)

def planned():
    return sweepgrad.run(task=task, dir="out", dry_run=True).cells[0].id

print(planned())
DATA[3, 1] = 7
print(planned())
WIDTH += 1
print(planned())
open("helper.py", "a").write("# edited")
print(planned())
"""


def test_a_function_from_a_script_keeps_its_cells_until_something_that_it_uses_changes(tmp_path):
    def ids(prefix):
        (tmp_path / "helper.py").write_text("loss = None\n")
        (tmp_path / "go.py").write_text(prefix + SCRIPT.format(width=3, fill=1.0))
        return subprocess.check_output([sys.executable, "go.py"], text=True).split()

    first = ids("")
    assert len(set(first)) == 4 and ids("\n# Two more lines.\n") == first
    assert not (tmp_path / "out").exists()


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Imported, with a second module that holds its model."""
    (tmp_path / "own_model.py").write_text(
        "WIDTH, SEEN = 1, []\nDEPTH = 1\nclass Net:\n    def forward(self): return 1\n"
    )
    (tmp_path / "own_task.py").write_text("import own_model\ndef task(): return own_model.Net()\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("own_task")
    del sys.modules["own_task"], sys.modules["own_model"]


@pytest.mark.filterwarnings("error")
def test_a_module_that_was_edited_since_its_import_is_refused_until_it_is_reloaded(module, tmp_path):
    (before,) = planned(task=module.task)
    file = tmp_path / "own_model.py"
    file.write_text(file.read_text().replace("return 1", "return 22"))
    with pytest.raises(ValueError, match=r"importlib\.reload\(own_model\)"):
        planned(task=module.task)
    importlib.reload(module.own_model)
    assert planned(task=module.task)[0].id != before.id


def test_a_patched_constant_that_ranks_will_not_see_gets_a_warning(module):
    module.own_model.DEPTH = 2
    with pytest.warns(UserWarning, match=r"own_model\.DEPTH has another value"):
        planned(task=module.task)


@pytest.fixture
def results(tmp_path):
    return sweepgrad.load(shutil.copytree(ROOT / "tests" / "fixtures" / "format-1", tmp_path / "old"))


def test_loaded_results_have_every_field_of_results_json_with_its_type(results):
    written = json.loads((results.dir / "results.json").read_text())["cells"]
    assert all(hasattr(cell, field) for cell, stored in zip(results.cells, written, strict=True) for field in stored)
    wrong = next(cell for cell in results.cells if cell.verdict == "differs")
    assert isinstance(wrong.causes[0], sweepgrad.Cause) and wrong.causes[0].id == "gradient_scale"
    assert wrong.config.world_size == wrong.config["world_size"] == 2 and wrong.grad_error > wrong.tolerance
    assert next(cell for cell in results.cells if cell.verdict == "failed").error.exception
    with pytest.raises(ValueError, match="is not a sweep's folder"):
        sweepgrad.load("nowhere")


def test_assert_equivalent_passes_only_when_something_was_shown_to_be(results):
    by_verdict = {cell.verdict: cell for cell in results.cells}
    fine, skipped = by_verdict["equivalent"], by_verdict["skipped"]
    references = [cell for cell in results.references if cell.verdict == "equivalent"]
    replace(results, cells=[fine, skipped], references=references).assert_equivalent()
    with pytest.warns(UserWarning, match="no layout was compared"):
        replace(results, cells=[references[0], skipped], references=references).assert_equivalent()
    with pytest.raises(AssertionError, match=r"(?s)gradient_scale.*fix:"):
        results.assert_equivalent()
    for cells in ([skipped], [fine, replace(fine, verdict="inconclusive")], [fine, replace(fine, verdict=None)]):
        with pytest.raises(AssertionError):
            replace(results, cells=cells, references=references).assert_equivalent()
    with pytest.raises(AssertionError):
        replace(results, cells=[fine], references=[by_verdict["failed"]]).assert_equivalent()


def test_to_pandas_has_a_row_for_each_cell(results, monkeypatch):
    frame = results.to_pandas()
    assert list(frame.verdict) == [cell.verdict for cell in results.cells] and set(frame.world_size) == {2}
    assert set(frame[frame.verdict == "differs"].causes) == {"gradient_scale"} and frame.columns.is_unique
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ImportError, match="pip install pandas"):
        results.to_pandas()


def test_a_thread_plans_with_the_users_variables_while_another_starts_a_job(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2")
    with ThreadPoolExecutor(1) as thread:
        with environment.changed({"CUDA_VISIBLE_DEVICES": "0"}):
            cells = thread.submit(planned, script=f"torchrun --nproc_per_node gpu {SCRIPTS}/correct.py", infer="all")
            time.sleep(0.5)
        assert [cell.config["world_size"] for cell in cells.result()] == [3]


def test_threads_may_plan_at_once_though_the_collector_switches_between_them():
    def plan(depth):
        return plan(depth - 1) if depth else [cell.id for cell in planned(task=task, world_size=2)]

    def let_another_thread_run(*_):
        time.sleep(1e-4)

    alone = plan(0)
    gc.callbacks.append(let_another_thread_run)
    try:
        with ThreadPoolExecutor(4) as threads:
            assert list(threads.map(plan, range(12))) == [alone] * 12
    finally:
        gc.callbacks.remove(let_another_thread_run)


def test_importing_task_brings_nothing_heavy():
    code = "import sys; from sweepgrad import Task; print({'hydra', 'torch', 'submitit', 'rich'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
