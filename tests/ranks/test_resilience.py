"""No finished work is lost or repeated, and no process is left behind."""

import os
import shutil
import signal
import subprocess
import uuid

import pytest
import torch
from driving import SUPPORT, Sweep, command, marked_processes, sweep, sweep_arguments, sweepgrad, wait_for

from sweepgrad.spec import machine

SMALL = [f"task={SUPPORT}/tasks/accidents.py", "effective_batch=12", "steps=5"]


@pytest.fixture
def env(tmp_path):
    mark = uuid.uuid4().hex
    yield {"SWEEPGRAD_TEST_MARK": mark, "STARTS": str(tmp_path / "starts")}
    wait_for(lambda: not marked_processes(mark), 15)


def start(folder, env, *overrides):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    arguments = command(*sweep_arguments(folder, *SMALL, *overrides))
    return subprocess.Popen(arguments, env=os.environ | env, start_new_session=True, **pipes)


def records(folder):
    return {path.parent.name: path.read_text() for path in folder.glob("cells/*/record.json")}


def updates_done(folder):
    return sum(len(path.read_text().splitlines()) for path in folder.glob("cells/*/history.jsonl"))


def test_an_accident_on_rank_1_costs_its_own_cell_and_is_retried(tmp_path, env):
    grid = [*SMALL, "world_size=2", "+task_args.accident=raise,kill,memory,hang,supervisor,none", "hang_timeout_s=6"]
    grid.append("hydra.launcher.cells_at_once=1")
    done = sweep(tmp_path / "sweep", *grid, env=env, status=1)
    assert not marked_processes(env["SWEEPGRAD_TEST_MARK"])
    words = {"raise": "ValueError: only rank 1", "kill": "SIGKILL", "memory": "allocate memory", "hang": "Hung"}
    for accident, exception in words.items():
        error = done.cell(accident=accident)["error"]
        assert error["rank"] == 1 and exception in error["exception"], error
        assert error["log"].endswith("rank1.log") and os.path.exists(error["log"])
    assert "The job died" in done.cell(accident="supervisor")["error"]["exception"]
    assert done.cell(accident="none")["verdict"] == "equivalent"
    assert "by peer" not in done.done.stdout and "\x1b" not in done.done.stdout

    before = records(tmp_path / "sweep")
    again = sweep(tmp_path / "sweep", *grid, env=env | {"MENDED": "1"})
    assert {cell["verdict"] for cell in again.cells} == {"equivalent"}
    assert not any("side by side" in (cell["timing_caveat"] or "") for cell in again.results["references"])
    assert sum(before[name] != record for name, record in records(tmp_path / "sweep").items()) == 5


def test_a_driver_that_is_killed_at_any_moment_loses_and_repeats_nothing(tmp_path, env):
    folder, grid = tmp_path / "sweep", ["world_size=1,2", "seed=0,1,2", "+task_args.pause=0.03", "wandb.mode=offline"]
    moments = [
        lambda: any(folder.glob("jobs/*/job.json")),
        lambda: updates_done(folder) > 1,
        lambda: len(records(folder)) >= 2,
        lambda: len(records(folder)) >= 4,
    ]
    finished = {}
    for moment in moments:
        with start(folder, env, *grid) as driver:
            wait_for(moment)
            driver.kill()
        # If submitit had started the job's process but not yet handed it the job, that waits a minute and then ends.
        handed_over = any(folder.glob("jobs/submitit/*_submitted.pkl"))
        wait_for(lambda: not marked_processes(env["SWEEPGRAD_TEST_MARK"]), 20 if handed_over else 90)
        assert finished.items() <= records(folder).items()
        finished = records(folder)
    (tmp_path / "starts").unlink()
    done = sweep(folder, *SMALL, *grid, env=env)
    assert [cell["verdict"] for cell in done.cells] == ["equivalent"] * 6
    assert finished.items() <= records(folder).items()
    assert len((tmp_path / "starts").read_text().splitlines() if len(finished) < 6 else []) == 6 - len(finished)


def test_ctrl_c_stops_everything_and_the_cell_goes_on_from_its_checkpoint(tmp_path, env):
    cell = ["steps=25", "world_size=3", "sync=never", "amp=fp16", "save_weights=true", "+task_args.pause=0.15"]
    folder, cell = tmp_path / "sweep", [*cell, "+task_args.warms_up=true", "+task_args.streams=true"]
    with start(folder, env, *cell, "checkpoint_every_s=0.2") as driver:
        wait_for(lambda: records(folder) and updates_done(folder) > 26 + 5)
        second = sweep(folder, *SMALL, *cell, status=2)
        os.killpg(driver.pid, signal.SIGINT)
        out = driver.stdout.read()
    assert "in use by another sweepgrad" in second.done.stderr
    assert driver.returncode == 130 and "Finished cells are kept" in out and "Traceback" not in out
    assert not marked_processes(env["SWEEPGRAD_TEST_MARK"])
    before = Sweep(folder).history(Sweep(folder).cells[0])
    assert Sweep(folder).cells[0]["verdict"] is None

    with start(tmp_path / "unbroken", env, *cell) as beside:  # Two sweeps at once must not meet, either.
        resumed = sweep(folder, *SMALL, *cell, env=env)
        beside.communicate()
    assert resumed.history(resumed.cells[0])[:3] == before[:3]
    weights = (torch.load(done.path(done.cells[0]) / "weights.pt") for done in (resumed, Sweep(tmp_path / "unbroken")))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_status_and_cancel_work_on_a_local_sweep(tmp_path, env):
    folder = tmp_path / "sweep"
    at_once = min(2, machine.cores())
    with start(folder, env, "steps=10000", "seed=0,1", "+task_args.pause=0.05") as driver:
        wait_for(lambda: len(list(folder.glob("cells/*/history.jsonl"))) == at_once and updates_done(folder) > 2)
        assert sweepgrad("status", folder).stdout.count("running") >= at_once
        assert "Cancelled the local job" in sweepgrad("cancel", folder).stdout
        assert "stopped" in driver.stdout.read()
    assert driver.returncode == 1


@pytest.mark.thorough
def test_two_sweeps_started_together_keep_their_own_folders_and_ranks(tmp_path, env):
    arguments = command(*SMALL, "world_size=2", "device=cpu", "wandb.mode=disabled", "strict=true")
    drivers = [subprocess.Popen([*arguments, f"seed={seed}"], cwd=tmp_path, env=os.environ | env) for seed in (1, 2)]
    assert [driver.wait(120) for driver in drivers] == [0, 0]
    assert sorted(Sweep(folder).cells[0]["config"]["seed"] for folder in tmp_path.glob("sweeps/*")) == [1, 2]


def test_resume_runs_only_what_is_new_edited_or_damaged(tmp_path, env):
    for name in ("accidents.py", "counting_net.py"):
        shutil.copy(SUPPORT / "tasks" / name, tmp_path)
    folder, starts = tmp_path / "sweep", tmp_path / "starts"

    def started(*overrides):
        starts.write_text("")
        assert {cell["verdict"] for cell in sweep(folder, *SMALL, "task=accidents.py", *overrides, env=env).cells} == {
            "equivalent"
        }
        return sorted(int(line.split()[0]) for line in starts.read_text().splitlines())

    (tmp_path / "settings.txt").write_text("64")
    assert started("seed=0,1,2") == [0, 1, 2]
    assert started("seed=0,1,2") == []
    _, cut_history, cut_record = (Sweep(folder).path(cell) for cell in Sweep(folder).cells)
    os.truncate(cut_history / "history.jsonl", 100)
    os.truncate(cut_record / "record.json", 100)
    assert started("seed=0,1,2,3") == [1, 2, 3]
    with open(tmp_path / "counting_net.py", "a") as file:
        file.write("# an edit to a module that the task imports\n")
    assert started("seed=0") == [0]
    (tmp_path / "settings.txt").write_text("48")  # a file that the task reads
    assert started("seed=0") == [0]


@pytest.mark.skipif(os.geteuid() != 0, reason="mounting a small file system needs root")
def test_a_full_disk_never_passes_for_a_result(tmp_path, env):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=200k", "tmpfs", disk], check=False).returncode:
        pytest.skip("a tmpfs cannot be mounted here")
    try:
        grid = [*SMALL, "steps=150", "seed=0,1,2,3,4"]
        full = sweep(disk / "sweep", *grid, env=env, status=1)
        assert "No space left" in full.done.stdout + full.done.stderr and "Traceback" not in full.done.stderr
        subprocess.run(["mount", "-o", "remount,size=50m", disk], check=True)
        done = sweep(disk / "sweep", *grid, env=env)
        assert [len(done.history(cell)) for cell in done.cells] == [151] * 5
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)
