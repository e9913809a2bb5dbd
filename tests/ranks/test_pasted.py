"""A launch command, audited as it is pasted."""

import contextlib
import json
import os
import pty
import shutil
import subprocess

import pytest
from driving import ROOT, SUPPORT, Sweep, command, marked_processes, sweepgrad

from sweepgrad import run
from sweepgrad.spec import machine


def test_a_pasted_command_is_read_confirmed_and_compared(tmp_path):
    shutil.copy(SUPPORT / "scripts" / "configured.py", tmp_path)
    (tmp_path / "conf.json").write_text(config := '{"batch_size": 4}')
    options = ["--device=cpu", "--steps=4", "--dir=sweep", "--set=wandb.mode=disabled"]
    arguments = ["conf.json", "--grad_accum", 4, "--out", "ckpt-{epoch}.pt", "--api_key", key := "k3y" * 5]
    launch = ["GREETING=a b", "torchrun", "--standalone", "--nproc_per_node", 2, "configured.py", *arguments]
    done = sweepgrad("audit", *options, *launch, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr

    assert "accum_steps  2     --grad_accum 4, which counts all ranks" in done.stdout
    assert "Its twin is one process with conf.json:1: batch_size = 16, --grad_accum 1." in done.stdout
    cell = Sweep(tmp_path / "sweep").cell(world_size=2, accum_steps=2, effective_batch=16)
    assert cell["verdict"] == "equivalent" and cell["grad_error"] < 1e-5
    assert (tmp_path / "conf.json").read_text() == config
    shown = [(tmp_path / "sweep" / name).read_text() for name in ("results.json", "summary.md", "report.html")]
    assert not any(key in text for text in [done.stdout, done.stderr, *shown])


def test_the_looks_and_the_cells_share_one_process_which_ends_with_the_call(tmp_path, monkeypatch):
    monkeypatch.setenv("SWEEPGRAD_TEST_MARK", str(tmp_path))
    script = f"torchrun --nproc_per_node 2 {ROOT}/examples/loops/accumulate_and_clip.py --micro-batch 8 --accum-steps 4"
    for jobs in (3, 1):  # The second time, only the looks run, and their process is left waiting for a job.
        results = run(script=script, steps=3, dir=tmp_path, device="cpu", wandb={"mode": "disabled"})
        assert results.cells[0].verdict == "equivalent" and not marked_processes(str(tmp_path))
        states = [json.loads(path.read_text()) for path in tmp_path.glob("**/jobs/*/state.json")]
        assert len(states) >= jobs and len({state["pid"] for state in states}) == 1
        for folder in ("cells/looks", "jobs"):
            shutil.rmtree(tmp_path / folder, ignore_errors=True)


NAMES_ITS_RUN = """
import argparse, os, time, torch, torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler
parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=4)
parser.add_argument("--fail-at", type=int)
parser.add_argument("--pause", type=float, default=0)
args = parser.parse_args()
print("RUN", os.environ["TORCHELASTIC_RUN_ID"], "THREADS", torch.get_num_threads())
dist.init_process_group("gloo")
data = torch.randn(64, 2, generator=torch.Generator().manual_seed(0))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step, rows in enumerate(DataLoader(data, args.batch, sampler=DistributedSampler(data)), 1):
    assert step != args.fail_at, "late trouble"
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(rows), rows).backward()
    time.sleep(args.pause)
    optimizer.step()
    open(f"step{step}.txt", "w").close()
"""
OPTIONS = ["audit", "--device=cpu", "--steps=6", "--dir=sweep", "--set=wandb.mode=disabled"]
LAUNCH = ["torchrun", "--nproc_per_node=2", "train.py"]


def first_lines(folder, logs):
    return {path.read_text().splitlines()[0] for path in folder.glob(logs)}


def test_the_two_looks_are_the_main_runs_of_the_cell_and_its_reference(tmp_path):
    (tmp_path / "train.py").write_text(NAMES_ITS_RUN)
    done = sweepgrad(*OPTIONS, *LAUNCH, cwd=tmp_path, env={"SWEEPGRAD_TEST_MARK": str(tmp_path)})
    assert done.returncode == 0 and not marked_processes(str(tmp_path)), done.stdout + done.stderr

    audit = Sweep(tmp_path / "sweep")
    looks = first_lines(audit.folder, "cells/looks/cells/*/rank0.log")
    assert len(looks) == 2 and looks == first_lines(audit.folder, "cells/*/rank0.log")
    assert all(line.endswith("THREADS 1") for line in looks)
    (cell,) = audit.cells
    assert cell["verdict"] == "equivalent" and len(audit.history(cell)) == 6
    assert (audit.path(cell) / "files" / "step6.txt").exists() and not (tmp_path / "step6.txt").exists()
    assert "0 to run" in sweepgrad(*OPTIONS, *LAUNCH, cwd=tmp_path).stdout


def test_a_command_that_fails_after_its_first_updates_is_still_read(tmp_path):
    (tmp_path / "train.py").write_text(NAMES_ITS_RUN)
    done = sweepgrad(*OPTIONS, *LAUNCH, "--fail-at=5", cwd=tmp_path)
    assert done.returncode == 1 and "Its twin is one process with --batch 8." in done.stdout, done.stdout + done.stderr
    audit = Sweep(tmp_path / "sweep")
    (cell,) = audit.cells
    assert "late trouble" in cell["error"]["exception"] and f"sweep/cells/{cell['id']}/" in cell["error"]["log"]
    assert first_lines(audit.folder, "cells/*/rank0.log") <= first_lines(audit.folder, "cells/looks/cells/*/rank0.log")


def test_the_twin_of_a_slow_script_gets_the_cores_of_its_ranks(tmp_path):
    (tmp_path / "train.py").write_text(NAMES_ITS_RUN)
    assert sweepgrad(*OPTIONS, *LAUNCH, "--pause=0.15", cwd=tmp_path).returncode == 0
    audit = Sweep(tmp_path / "sweep")
    (cell,), (reference,) = audit.cells, audit.results["references"]
    logs = [audit.path(cell) / "rank0.log", audit.path(cell) / "twin-rank0.log", audit.path(reference) / "rank0.log"]
    threads = [int(log.read_text().split()[3]) for log in logs]
    assert cell["verdict"] == "equivalent" and threads == [1, min(2, machine.cores()), min(2, machine.cores())]


def test_a_terminal_shows_progress_while_the_command_is_read(tmp_path):
    (tmp_path / "train.py").write_text(NAMES_ITS_RUN)
    screen, terminal = pty.openpty()
    audit = subprocess.Popen(
        command(*OPTIONS, *LAUNCH), cwd=tmp_path, stdout=terminal, env=os.environ | {"TERM": "xterm"}
    )
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError):  # Its end of the terminal has closed.
        while more := os.read(screen, 4096):
            shown += more
    os.close(screen)
    assert audit.wait() == 0
    assert shown.index(b"Reading the command, 0 s") < shown.index(b"2 ranks: importing") < shown.index(b"was read as")


def test_a_refused_command_leaves_no_process(tmp_path):
    done = sweepgrad(*OPTIONS, *LAUNCH, cwd=tmp_path, env={"SWEEPGRAD_TEST_MARK": str(tmp_path)})
    assert done.returncode == 2 and "there is no file" in done.stderr and not marked_processes(str(tmp_path))


WORKS_OUT_ITS_ACCUMULATION = """
import argparse, torch
from torch.utils.data import DataLoader
parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int)
parser.add_argument("--depth", type=int)
args = parser.parse_args()
accumulation = 2 ** 3 // args.batch
torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(args.depth)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for number, rows in enumerate(DataLoader(torch.randn(64, 2), args.batch), 1):
    (torch.nn.functional.mse_loss(model(rows), rows) / accumulation).backward()
    if number % accumulation == 0:
        optimizer.step()
        optimizer.zero_grad()
"""


def test_a_number_that_equals_the_accumulation_by_chance_is_left_alone(tmp_path):
    (tmp_path / "train.py").write_text(WORKS_OUT_ITS_ACCUMULATION)
    done = sweepgrad(*OPTIONS, "python", "train.py", "--batch", 4, "--depth", 2, cwd=tmp_path)
    (cell,) = Sweep(tmp_path / "sweep").cells
    assert "--depth 1" not in done.stdout and cell["verdict"] != "differs", done.stdout


JOINS_IF_LAUNCHED = """
import multiprocessing, os, torch, torch.distributed as dist

def prepare():
    multiprocessing.Process(target=print).start()

model = torch.nn.Linear(4, 1)
if int(os.environ.get("WORLD_SIZE", 1)) > 1:
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(4):
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def test_plain_python_is_one_process_though_the_script_would_join_more(tmp_path):
    (tmp_path / "train.py").write_text(JOINS_IF_LAUNCHED)
    sweepgrad(*OPTIONS, "python", "train.py", cwd=tmp_path)
    assert [cell["config"]["world_size"] for cell in Sweep(tmp_path / "sweep").cells] == [1]


WITH_FABRIC = """
import lightning_fabric, torch

fabric = lightning_fabric.Fabric()
fabric.launch()
model = torch.nn.Linear(4, 1)
model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.1))
for _ in range(4):
    fabric.backward(model(torch.randn(8, 4)).square().mean())
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.mark.thorough
def test_under_plain_python_lightning_starts_a_rank_for_each_gpu(tmp_path):
    (tmp_path / "train.py").write_text(WITH_FABRIC)
    sweepgrad("audit", "--dir=sweep", "--set=wandb.mode=disabled", "python", "train.py", cwd=tmp_path)
    assert [cell["config"]["world_size"] for cell in Sweep(tmp_path / "sweep").cells] == [2]
