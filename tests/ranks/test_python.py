"""`sweepgrad.run` with real ranks, from the places that people call it: pytest, a script, a Hydra app, a notebook."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import nbclient
import nbformat
import pytest
import torch
from driving import marked_processes, wait_for

import sweepgrad

QUIET = {"device": "cpu", "wandb_mode": "disabled", "steps": 3}
DEFINITIONS = """
import functools, torch, sweepgrad

class Net(torch.nn.Sequential):
    def __init__(self, width):
        super().__init__(torch.nn.Linear(4, width), torch.nn.Tanh(), torch.nn.Linear(width, 1))

DATA = torch.randn(128, 4, generator=torch.Generator().manual_seed(0))

@functools.cache
def data():
    return DATA

def task(width=3):
    return sweepgrad.Task(lambda: Net(width), data(), lambda model, batch: (model(batch) - 1).square().mean())
"""


def task():
    data = torch.randn(128, 4)
    return sweepgrad.Task(lambda: torch.nn.Linear(4, 1), data, lambda model, batch: model(batch).square().mean())


def python(*arguments, cwd):
    done = subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_from_pytest_it_prints_nothing_and_changes_nothing(tmp_path, capfd):
    def state():
        handlers = [signal.getsignal(number) for number in signal.valid_signals()]
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [])
        return handlers, blocked, list(sys.argv), list(sys.path), dict(os.environ), os.getcwd()

    before, keys = state(), {"task": task, "world_size": 2, "accum_steps": 2, "dir": tmp_path / "out", **QUIET}
    results = sweepgrad.run(loss_norm=["count", "undivided"], **keys)
    assert state() == before and capfd.readouterr() == ("", "")
    assert [(cell.verdict, [cause.id for cause in cell.causes]) for cell in results.cells] == [
        ("equivalent", []),
        ("differs", ["gradient_scale"]),
    ]
    assert sweepgrad.load(tmp_path / "out") == results
    assert results.to_json() == json.loads((tmp_path / "out" / "results.json").read_text())
    assert sweepgrad.run(strict=True, **keys).cells[0].samples_per_second == results.cells[0].samples_per_second
    with pytest.raises(AssertionError, match="gradient_scale"):
        sweepgrad.run(strict=True, loss_norm="undivided", **keys)


def test_two_sweeps_at_once_from_threads(tmp_path):
    def run(seed):
        return sweepgrad.run(task=task, world_size=2, seed=seed, dir=tmp_path / str(seed), strict=True, **QUIET)

    with ThreadPoolExecutor() as threads:
        assert len({results.cells[0].loss for results in threads.map(run, [0, 1])}) == 2


def test_from_a_script_with_no_main_guard_that_resumes(tmp_path):
    call = f"sweepgrad.run(task=task, task_args={{'width': 5}}, world_size=2, dir='out', **{QUIET}).cells[0]"
    (tmp_path / "go.py").write_text(f"{DEFINITIONS}\ncell = {call}\nprint(cell.verdict, cell.samples_per_second)")
    first = python("go.py", cwd=tmp_path)
    assert first.startswith("equivalent") and python("go.py", cwd=tmp_path) == first


def test_a_change_that_the_tasks_source_does_not_show_runs_its_cells_again(tmp_path, monkeypatch):
    file = tmp_path / "by_name.py"
    file.write_text("""
import importlib, torch, sweepgrad

def model():
    normalise = importlib.import_module("settings").NORMALISE != (open("flip.txt").read() == "yes")
    return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4) if normalise else torch.nn.Tanh())

def task():
    return sweepgrad.Task(model, torch.randn(64, 4), lambda model, batch: (model(batch) - batch).abs().mean())
""")

    def verdict(**keys):
        return sweepgrad.run(task=file, accum_steps=2, dir=tmp_path / "out", **QUIET, **keys).cells[0].verdict

    for folder, flip in (("a", "no"), ("b", "yes")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "flip.txt").write_text(flip)
    (tmp_path / "settings.py").write_text("NORMALISE = False")
    monkeypatch.chdir(tmp_path / "a")
    assert verdict() == verdict(dry_run=True) == "equivalent"
    monkeypatch.chdir(tmp_path / "b")
    assert verdict(dry_run=True) is None
    monkeypatch.chdir(tmp_path / "a")
    (tmp_path / "settings.py").write_text("NORMALISE = True")
    assert verdict() == "differs"


def test_a_task_that_starts_a_sweep_when_it_is_imported_is_told_so(tmp_path, monkeypatch):
    (tmp_path / "eager.py").write_text(f"{DEFINITIONS}\nsweepgrad.run(task='eager.py', **{QUIET})")
    monkeypatch.chdir(tmp_path)
    (cell,) = sweepgrad.run(task="eager.py", dir="out", **QUIET).cells
    assert cell.verdict == "failed" and 'if __name__ == "__main__"' in cell.error.exception
    assert not (tmp_path / "sweeps").exists()


@pytest.mark.thorough
def test_inside_a_hydra_app_whose_task_lies_in_a_package(tmp_path):
    (tmp_path / "src" / "lab").mkdir(parents=True)
    (tmp_path / "src" / "lab" / "parts.py").write_text(DEFINITIONS)
    (tmp_path / "src" / "lab" / "tasks.py").write_text("from . import parts\ndef small(): return parts.task()")
    (tmp_path / "src" / "app.yaml").write_text("sizes: [1, 2]\nown: 1\n")
    (tmp_path / "src" / "app.py").write_text(f"""
import hydra, sweepgrad
from hydra.core.hydra_config import HydraConfig
from lab.tasks import small

@hydra.main(config_path=".", config_name="app", version_base="1.2")
def main(config):
    results = sweepgrad.run(task=small, experiment="tour", world_size=config.sizes, accum_steps=1, amp="fp32",
                            clip="none", **{QUIET})
    state = HydraConfig.get().job.name, hydra.compose("app").own, str(hydra.version.getbase())
    print("found", config.own, *state, *(cell.verdict for cell in results.cells))

main()
""")
    out = python("src/app.py", "-m", "own=2,3", "hydra.job.chdir=true", cwd=tmp_path)
    found = [line for line in out.splitlines() if line.startswith("found")]
    assert found == [f"found {own} app 1 1.2 equivalent equivalent" for own in (2, 3)]


def test_in_a_notebook_results_draw_as_a_table(tmp_path):
    call = f"sweepgrad.run(task=task, accum_steps=2, loss_norm=['count', 'undivided'], **{QUIET})"
    book = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code) for code in (DEFINITIONS, call)])
    nbclient.NotebookClient(book, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    (shown,) = book.cells[1].outputs
    assert shown.data["text/html"].count("<tr>") == 4 and "differs: gradient_scale</td>" in shown.data["text/html"]
    assert "2 cells: 1 equivalent, 1 differs" in shown.data["text/plain"]


@pytest.mark.parametrize("stop", ["interrupt", "cancel"])
@pytest.mark.parametrize("when", ["jobs/submitit/*", "cells/*/history.jsonl"])
def test_stopping_a_sweep_ends_its_ranks_and_not_the_program(tmp_path, stop, when):
    code = f"""
import sweepgrad
try:
    print(sweepgrad.run(task="digits", dir="out", **{QUIET | {"steps": 10**7}}).cells[0].verdict, flush=True)
except KeyboardInterrupt:
    print("interrupted", flush=True)
input()
"""
    environment, pipe = os.environ | {"SWEEPGRAD_TEST_MARK": str(tmp_path)}, subprocess.PIPE
    with subprocess.Popen(
        [sys.executable, "-c", code], cwd=tmp_path, env=environment, stdin=pipe, stdout=pipe, text=True, process_group=0
    ) as program:
        wait_for(lambda: list((tmp_path / "out").glob(when)))
        if stop == "interrupt":
            os.killpg(program.pid, signal.SIGINT)  # as a terminal or Jupyter does
        else:
            python("-m", "sweepgrad", "cancel", "out", cwd=tmp_path)
        assert program.stdout.readline() == {"interrupt": "interrupted\n", "cancel": "None\n"}[stop]
        wait_for(lambda: [process.pid for process in marked_processes(str(tmp_path))] == [program.pid], 20)
        program.communicate("\n")
    assert program.returncode == 0 and (tmp_path / "out" / "report.html").exists()


def test_an_interrupt_while_the_job_is_being_started_leaves_no_process(tmp_path):
    """It can land inside Thread.start, and the thread then submits a job that nobody has waited for."""
    code = f"""
import threading, sweepgrad

def start_and_be_interrupted(thread, start=threading.Thread.start):
    threading.Thread.start = start
    start(thread)
    raise KeyboardInterrupt

threading.Thread.start = start_and_be_interrupted
try:
    sweepgrad.run(task="digits", dir="out", **{QUIET | {"steps": 10**7}})
except KeyboardInterrupt:
    for thread in set(threading.enumerate()) - {{threading.current_thread()}}:
        thread.join(1)
    print("interrupted", flush=True)
input()
"""
    environment, pipe = os.environ | {"SWEEPGRAD_TEST_MARK": str(tmp_path)}, subprocess.PIPE
    with subprocess.Popen(
        [sys.executable, "-c", code], cwd=tmp_path, env=environment, stdin=pipe, stdout=pipe
    ) as program:
        assert program.stdout.readline() == b"interrupted\n"
        left = [process.pid for process in marked_processes(str(tmp_path))]
        program.communicate(b"\n")
    assert left == [program.pid]
