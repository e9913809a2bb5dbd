"""The Slurm launcher, against a real Slurm."""

import json
import os
import shutil
import signal
import subprocess
import sys

import cluster
import pytest
import torch
from driving import SCRIPTS, SUPPORT, Sweep, command, sweep, sweep_arguments, sweepgrad, wait_for

SLURM = ["hydra/launcher=slurm", "hydra.launcher.ranks_per_node=4"]
SMALL = [f"task={SUPPORT}/tasks/accidents.py", "effective_batch=12", "steps=4"]


@pytest.fixture(scope="module")
def slurm():
    if reason := cluster.unavailable():
        pytest.skip(reason)
    with cluster.running() as running:
        yield running


def nonce(folder):
    return json.loads((folder / "sweep.json").read_text())["nonce"]


def test_jobs_take_their_shape_from_the_world_size(slurm, tmp_path):
    assert not slurm.run("sacct", "--noheader")
    folder = tmp_path / """a "sweep's" folder"""
    setup = 'hydra.launcher.setup=["echo set up by the user"]'
    done = sweep(folder, *SLURM, *SMALL, setup, "world_size=1,2,6", "sync=last,never", env=slurm.env)
    assert [cell["verdict"] for cell in done.cells] == ["equivalent"] * 3 + ["differs", "equivalent", "differs"]
    assert len(done.history(done.cell(world_size=6, sync="last"))[1]["rank_grad_norms"]) == 6
    jobs = slurm.jobs(nonce(folder))
    shapes = {(job["NumTasks"], job["NumNodes"], job["NtasksPerN:B:S:C"].split(":")[0]) for job in jobs}
    assert shapes == {("1", "1", "1"), ("2", "1", "2"), ("6", "2", "3")}
    assert not any("TresPerNode" in job for job in jobs)
    assert all("set up by the user" in path.read_text() for path in folder.glob("jobs/submitit/*.out"))


def test_a_scripts_own_function_is_sent_to_slurm_from_python(slurm, tmp_path):
    (tmp_path / "statistics.py").write_text("raise SystemExit('the wrong module')")
    (tmp_path / "src").mkdir()
    (tmp_path / "src" / "go.py").write_text("""
import sweepgrad

def task():
    import torch
    return sweepgrad.Task(lambda: torch.nn.Linear(2, 1), torch.randn(64, 2), lambda model, x: model(x).square().mean())

keys = dict(task=task, world_size=2, steps=2, device="cpu", wandb="off", dir="out", launcher="slurm")
print(*(sweepgrad.run(detach=detach, **keys).cells[0].verdict for detach in (True, False)))
""")
    environment = os.environ | slurm.env
    out = subprocess.check_output([sys.executable, "src/go.py"], cwd=tmp_path, env=environment, text=True)
    assert out == "None equivalent\n" and len(slurm.jobs(nonce(tmp_path / "out"))) == 2


def test_gpu_requests_arrays_reattaching_and_cancelling(slurm, tmp_path):
    folder, waiting = (
        tmp_path / "sweep",
        [*SLURM, *SMALL, "device=auto", "hydra.launcher.additional_parameters.begin=now+3600"],
    )
    grid = [*waiting, "world_size=1,6,7", "seed=0,1,2", "hydra.launcher.cells_per_job=2", "detach=true"]
    assert "sweepgrad cancel" in sweep(folder, *grid, env=slurm.env).done.stdout
    sweep(tmp_path / "other", *waiting, "--detach", env=slurm.env)
    requests = {
        job["NumTasks"]: (job.get("TresPerNode"), job.get("TresPerTask"), job["ArrayTaskId"])
        for job in slurm.jobs(nonce(folder))
    }
    assert {
        tasks: (node and node[-5:], task and task[-5:], array[:3]) for tasks, (node, task, array) in requests.items()
    } == {
        "1": ("gpu:1", None, "0-1"),
        "6": ("gpu:3", None, "0-1"),
        "7": ("gpu:4", None, "0-1"),
    }

    queue = slurm.queue()
    again = sweep(folder, *grid, env=slurm.env).done
    assert "reattached to 6 Slurm jobs; 0 to run" in again.stdout and "keep their Slurm settings" in again.stderr
    assert sweep(folder, *grid, "--dry-run", env=slurm.env).done.stdout.count("  wait  ") == 9
    assert slurm.queue() == queue
    assert sweepgrad("status", folder, env=slurm.env).stdout.count("pending (BeginTime)") == 9

    shutil.copytree(folder, tmp_path / "copy")
    on_the_copy = sweepgrad("cancel", tmp_path / "copy", env=slurm.env)
    assert "no job" in on_the_copy.stdout and f"copied from {folder}" in on_the_copy.stderr
    assert "Cancelled" in sweepgrad("cancel", folder, env=slurm.env).stdout
    assert [job["JobState"] for job in slurm.jobs(nonce(tmp_path / "other"))] == ["PENDING"] and len(slurm.queue()) == 1
    assert sweepgrad("status", folder, env=slurm.env).stdout.count("  stopped") == 9
    sweepgrad("cancel", tmp_path / "other", env=slurm.env)


def test_jobs_finish_judge_and_log_with_no_driver_and_a_failure_costs_one_cell(slurm, tmp_path):
    folder = tmp_path / "sweep"
    accidents = "+task_args.accident=raise,kill,none"
    arguments = sweep_arguments(folder, *SLURM, *SMALL, "world_size=2", accidents, "device=auto", "wandb.mode=offline")
    with subprocess.Popen(command(*arguments), env=os.environ | slurm.env, stdout=subprocess.PIPE, text=True) as driver:
        driver.stdout.readline()
        driver.send_signal(signal.SIGINT)
        assert "go on without this command" in driver.stdout.read()
    assert driver.returncode == 130
    wait_for(lambda: not slurm.queue())
    raised, killed, fine = Sweep(folder).cells
    assert (raised["error"]["rank"], killed["error"]["rank"], fine["verdict"]) == (1, 1, "equivalent")
    assert "only rank 1" in raised["error"]["exception"] and "SIGKILL" in killed["error"]["exception"]
    assert len(list(folder.glob("wandb/**/*.wandb"))) == 6


@pytest.mark.parametrize("interruption", ["requeue", "time limit"])
def test_an_interrupted_cell_ends_bit_for_bit_like_an_unbroken_one(slurm, tmp_path, interruption):
    cell = [*SMALL, "steps=40", "world_size=2", "amp=fp16", "schedule=cosine", "save_weights=true"]
    unbroken = sweep(tmp_path / "unbroken", *cell)
    folder, starts = tmp_path / "sweep", tmp_path / "starts"
    sweep(folder, *cell, *SLURM, "+task_args.pause=0.1", "detach=true", env=slurm.env | {"STARTS": str(starts)})
    (own,) = Sweep(folder).cells
    history = Sweep(folder).path(own) / "history.jsonl"
    wait_for(lambda: history.exists() and len(history.read_text().splitlines()) > 5)
    (job,) = (job["JobId"] for job in slurm.jobs(nonce(folder)) if job["NumTasks"] == "2")
    slurm.run(
        *(["scontrol", "requeue", job] if interruption == "requeue" else ["scancel", "--batch", "--signal=USR2", job])
    )
    wait_for(lambda: job in slurm.run("squeue", "--noheader", "--states=PENDING", "--format=%i").split())
    before = Sweep(folder).history(own)
    assert 5 < len(before) < 41
    wait_for(lambda: not slurm.queue())

    resumed = Sweep(folder)
    assert resumed.cells[0]["verdict"] == "equivalent" and starts.read_text().splitlines().count("0 2") == 2
    assert resumed.history(own)[:5] == before[:5]  # with their timings, so they were not run again
    assert [row.get("loss") for row in resumed.history(own)] == [
        row.get("loss") for row in unbroken.history(unbroken.cells[0])
    ]
    weights = (torch.load(done.path(done.cells[0]) / "weights.pt") for done in (resumed, unbroken))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_code_that_changed_while_its_job_waited_is_not_run(slurm, tmp_path):
    for name in ("accidents.py", "counting_net.py"):
        shutil.copy(SUPPORT / "tasks" / name, tmp_path)
    held = "hydra.launcher.additional_parameters.hold=true"
    sweep(tmp_path / "sweep", *SLURM, *SMALL, "task=accidents.py", held, "detach=true", env=slurm.env)
    with open(tmp_path / "counting_net.py", "a") as file:
        file.write("open('ran', 'w').close()\n")
    slurm.run("scontrol", "release", *slurm.queue())
    wait_for(lambda: not slurm.queue())
    assert "changed after the sweep was submitted" in Sweep(tmp_path / "sweep").cells[0]["error"]["exception"]
    assert not (tmp_path / "ran").exists()


def test_a_script_runs_across_two_nodes(slurm, tmp_path):
    script = f'script="{SCRIPTS}/mean_of_means.py {{micro_batch}} 1"'
    layout = ["world_size=2", "hydra.launcher.ranks_per_node=1", "effective_batch=16"]
    (cell,) = sweep(tmp_path / "sweep", *SLURM, script, *layout, env=slurm.env).cells
    assert [cause["id"] for cause in cell["causes"]] == ["mean_of_means"]
    assert cell["grad_error"] > cell["tolerance"]  # from the fed twin, which ran as one task of this job


def test_a_job_that_dies_before_it_starts_fails_its_cells(slurm, tmp_path):
    setup = 'hydra.launcher.setup=["echo no such module >&2", "exit 1"]'
    done = sweep(tmp_path / "sweep", *SLURM, *SMALL, setup, env=slurm.env, status=1)
    assert "no such module" in done.cells[0]["error"]["traceback"]


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("hydra.launcher.partition=nowhere", "nvalid partition"),
        ("hydra.launcher.ranks_per_node=8", "world_size=8"),
        ("world_size=1,12", "world_size=12"),
    ],
)
def test_a_refused_submission_is_one_message_and_leaves_nothing_queued(slurm, tmp_path, override, words):
    done = sweep(
        tmp_path / "sweep", *SLURM, *SMALL, "device=cuda", "world_size=1,8", override, env=slurm.env, status=2
    ).done
    assert words in done.stderr and "Traceback" not in done.stderr
    assert not slurm.queue()


def test_a_dry_run_needs_no_slurm_and_a_real_one_says_that_it_does(tmp_path):
    grid = [
        *SLURM,
        "hydra.launcher.partition=gpu,big",
        "hydra.launcher.mem_gb=1.5",
        "device=auto",
        "world_size=1,6",
        "seed=0,1",
    ]
    out = sweep(tmp_path / "sweep", *grid, "--dry-run", env={"PATH": ""}).done.stdout
    for line in ("--nodes=2", "--ntasks-per-node=3", "--gpus-per-node=3", "--partition=gpu,big", "--mem=1536M"):
        assert f"#SBATCH {line}\n" in out
    assert "world_size=6 seed=1" in out and not (tmp_path / "sweep").exists()
    assert "needs sbatch on the PATH" in sweep(tmp_path / "sweep", *grid, env={"PATH": ""}, status=2).done.stderr


def test_slurm_values_stay_as_typed_and_only_a_gpu_option_replaces_the_request(tmp_path):
    def script(*keys):
        keys = [f"hydra.launcher.{key}" for key in keys]
        return sweep(tmp_path / "sweep", *SLURM, *keys, "device=auto", "world_size=2", "--dry-run").done

    more = "additional_parameters."
    out = script("account=2024_001", "gpu_type=a100", more + "gres=lscratch:10", more + "mail-type=END,FAIL").stdout
    for line in ("--account=2024_001", "--gpus-per-node=a100:2", "--gres=lscratch:10", "--mail-type=END,FAIL"):
        assert f"#SBATCH {line}\n" in out
    own = script(more + "gres=gpu:2")
    assert "--gpus-per-node" not in own.stdout and "whatever its world size" in own.stderr
