"""The Slurm launcher, against a real Slurm."""

import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import time

import cluster
import pairs
import pytest
import torch
from driving import SCRIPTS, SUPPORT, Sweep, command, first_and_thorough, sweep, sweep_arguments, sweepgrad, wait_for
from service import Service, serving

from sweepgrad.sandbox.kernel import landlock

SLURM = ["hydra/launcher=slurm", "hydra.launcher.ranks_per_node=4"]
SMALL = [f"task={SUPPORT}/tasks/accidents.py", "effective_batch=12", "steps=4"]


@pytest.fixture(scope="module")
def started():
    if reason := cluster.unavailable():
        pytest.skip(reason)
    with cluster.running() as running:
        yield running


@pytest.fixture
def slurm(started):
    yield started
    started.clear()


def nonce(folder):
    return json.loads((folder / "sweep.json").read_text())["nonce"]


def status(folder, slurm):
    return sweepgrad("status", folder, env=slurm.env).stdout


def in_front(tmp_path, **programs):
    """A PATH on which these shell scripts stand in front of Slurm's own commands, which they get as $real."""
    (tmp_path / "bin").mkdir()
    for name, text in programs.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/bash\nreal={shutil.which(name)}\n{text}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    return {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}


def test_jobs_take_their_shape_from_the_world_size_and_nothing_from_the_allocation_around(slurm, tmp_path):
    assert not slurm.run("sacct", "--noheader")
    folder = tmp_path / """a "sweep's" folder"""
    setup = 'hydra.launcher.setup=["echo set up by the user"]'
    around = {"SLURM_CPU_BIND": "mask_cpu:0xF000", "SLURM_MEM_PER_CPU": "999999", "SLURM_MEM_PER_GPU": "1"}
    around |= {"SLURM_ARRAY_JOB_ID": "999", "SLURM_ARRAY_TASK_ID": "7", "SRUN_CPUS_PER_TASK": "64"}
    profile = {"SBATCH_PARTITION": "closed", "SBATCH_TIMELIMIT": "7", "SBATCH_GPUS": "1", "SBATCH_ACCOUNT": "kept"}
    grid = [setup, "hydra.launcher.partition=main", "world_size=2,6", "sync=last,never"]
    done = sweep(folder, *SLURM, *SMALL, *grid, env=slurm.env | around | profile)
    assert [cell["verdict"] for cell in done.cells] == ["equivalent", "differs"] * 2
    assert len(done.history(done.cell(world_size=6, sync="last"))[1]["rank_grad_norms"]) == 6
    jobs = slurm.jobs(nonce(folder))
    shapes = {(job["NumTasks"], job["NumNodes"], job["NtasksPerN:B:S:C"][0], job["MinMemoryNode"]) for job in jobs}
    assert shapes == {("1", "1", "1", "4G"), ("2", "1", "2", "8G"), ("6", "2", "3", "12G")}
    assert {(job["Partition"], job["TimeLimit"], job["Account"]) for job in jobs} == {("main", "01:00:00", "kept")}
    assert not any("TresPerNode" in job or "TresPerJob" in job for job in jobs)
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
    said = sweep(folder, *grid, env=slurm.env).done.stdout
    ids = sorted(job["ArrayJobId"] for job in slurm.jobs(nonce(folder)))
    assert "sweepgrad cancel" in said and sorted(re.search("job ids: (.*)", said)[1].split()) == ids
    # The most that a node holds of what ranks get by default.
    sizes = {job["NumTasks"]: (job["CPUs/Task"], job["MinMemoryNode"]) for job in slurm.jobs(nonce(folder))}
    assert sizes == {"1": ("4", "32G"), "6": ("2", "24G"), "7": ("2", "32G")}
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
    rows = re.findall(r"^\w{12} .* pending \(BeginTime\).* \d+_\d PENDING$", status(folder, slurm), re.MULTILINE)
    assert len(rows) == 9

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
    arguments = sweep_arguments(folder, *SLURM, *SMALL, "world_size=2", accidents, "wandb.mode=offline")
    with subprocess.Popen(command(*arguments), env=os.environ | slurm.env, stdout=subprocess.PIPE, text=True) as driver:
        driver.stdout.readline()
        driver.send_signal(signal.SIGINT)
        assert "go on without this command" in driver.stdout.read()
    assert driver.returncode == 130
    wait_for(lambda: not slurm.queue())
    raised, killed, fine = Sweep(folder).cells
    assert (raised["error"]["rank"], killed["error"]["rank"], fine["verdict"]) == (1, 1, "equivalent")
    assert "only rank 1" in raised["error"]["exception"] and "SIGKILL" in killed["error"]["exception"]
    assert "hydra.launcher.mem_gb" in killed["error"]["exception"]
    assert re.search(rf"^{fine['id']} .* equivalent +4 +{fine['loss']:.4g} +\d+ COMPLETED", status(folder, slurm), re.M)
    assert "ValueError: only rank 1" in sweepgrad("logs", folder, "task_args.accident=raise", env=slurm.env).stdout
    assert len(list(folder.glob("wandb/**/*.wandb"))) == 6


@pytest.mark.parametrize("interruption", first_and_thorough("time limit", "requeue"))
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


def test_a_script_on_two_nodes_sees_its_own_files_and_changes_none_of_the_users(slurm, tmp_path):
    (tmp_path / "best.pt").write_text("mine")
    with serving(Service()) as service:
        (tmp_path / "train.py").write_text(f"""
import os, requests, tempfile, torch, torch.distributed as dist
dist.init_process_group("gloo")
assert open("best.pt").read() == "mine"
dist.barrier()
if dist.get_rank() == 1:
    torch.save(5, "last.pt"); os.system("cp last.pt best.pt"); requests.put("{service.url}/model"); tempfile.mkdtemp()
dist.barrier()
assert torch.load("best.pt") == 5
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
model(torch.randn(4, 2)).sum().backward()
torch.optim.SGD(model.parameters(), 0.1).step()
""")
        (temporary := tmp_path / "tmp").mkdir()
        keys = [*SLURM[:1], "hydra.launcher.ranks_per_node=1", "script=train.py", "world_size=2"]
        (cell,) = sweep(tmp_path / "sweep", *keys, env=slurm.env | {"TMPDIR": str(temporary)}).cells
    assert not cell["error"] and any("PUT /model" in note for note in cell["notes"])
    assert (tmp_path / "best.pt").read_text() == "mine" and not service.writes
    assert not [name for name in os.listdir(temporary) if name.startswith((".sweepgrad", "tmp"))]


def test_a_script_runs_across_two_nodes_under_a_sites_launcher(slurm, tmp_path):
    """Each node's ranks get a network of their own, in which the host's name still means loopback."""
    site = tmp_path / "site" / "hydra" / "launcher" / "mysite.yaml"
    site.parent.mkdir(parents=True)
    script = f'script="{SCRIPTS}/mean_of_means.py {{micro_batch}} 1"'
    with cluster.networks() as networks:
        enter = f"ip netns exec {networks}$SLURM_NODEID" if networks else ""
        wrapper = tmp_path / "container"
        wrapper.write_text(f'#!/bin/bash\necho $Greeting $Extra >> {tmp_path}/entered\nexec {enter} "$@"\n')
        wrapper.chmod(0o755)
        site.write_text(f"""
            defaults: [submitit_slurm]
            name: mine
            ranks_per_node: 1
            mem_per_cpu: 1G
            python: {wrapper} {sys.executable}
            srun_args: ["--export=ALL,Extra=there"]
        """)
        keys = [f"--config-dir={tmp_path}/site", "hydra/launcher=mysite", "+hydra.job.env_set.Greeting=hello"]
        env = slurm.env | {"PATH": cluster.SEARCH}
        (cell,) = sweep(tmp_path / "sweep", *keys, script, "world_size=2", "effective_batch=16", env=env).cells
    assert [cause["id"] for cause in cell["causes"]] == ["mean_of_means"]
    assert cell["grad_error"] > cell["tolerance"]  # from the fed twin, which ran as one task of this job
    assert set((tmp_path / "entered").read_text().splitlines()) == {"hello there"}
    assert {(job["JobName"][:5], job["MinMemoryCPU"]) for job in slurm.jobs(nonce(tmp_path / "sweep"))} == {
        ("mine-", "1G")
    }


def test_a_job_that_was_given_gpus_does_not_train_on_cpus(slurm, tmp_path):
    if torch.cuda.is_available():
        pytest.skip("this machine has GPUs")
    keys = ["device=auto", "hydra.launcher.cpus_per_gpu=2", "hydra.launcher.mem_per_gpu=2G"]
    done = sweepgrad("doctor", *SLURM, *keys, "wandb=off", cwd=tmp_path, env=slurm.env)
    assert done.returncode == 1 and re.findall(r"^(ok|FAIL) +(\w+)", done.stdout, re.M) == [
        ("ok", "Slurm"),
        ("FAIL", "GPUs"),
        *[("ok", "protection")] * bool(landlock.version()),
    ]
    (folder,) = tmp_path.glob("sweeps/*")
    assert all("Slurm gave this job GPUs, but" in cell["error"]["exception"] for cell in Sweep(folder).cells)


def test_doctor_takes_its_jobs_back_when_they_do_not_start(slurm, tmp_path):
    late = "hydra.launcher.additional_parameters.begin=now+3600"
    done = sweepgrad("doctor", *SLURM, late, "--wait=1", "wandb=off", cwd=tmp_path, env=slurm.env)
    assert done.returncode == 1 and "--wait 1800" in done.stdout and not slurm.queue()


@pytest.mark.parametrize("stale_seconds", [0, 8])
def test_a_result_that_nfs_hides_is_waited_for_and_kept(slurm, tmp_path, stale_seconds):
    folder = tmp_path / "sweep"
    nfs = {"PYTHONPATH": f"{SUPPORT}/stale_nfs", "STALE_FOLDER": str(folder), "STALE_SECONDS": str(stale_seconds)}
    done = sweep(folder, *SLURM, *SMALL, env=slurm.env | nfs)
    assert done.cells[0]["verdict"] == "equivalent" and len(slurm.jobs(nonce(folder))) == 1


def test_squeue_is_asked_ever_more_rarely_even_while_it_fails(slurm, tmp_path):
    failing = in_front(tmp_path, squeue=f"echo >> {tmp_path}/asked; exit 1")
    waits = f'hydra.launcher.setup=["until [ -e {tmp_path}/asked ]; do sleep 0.1; done"]'  # or it might end unasked
    before = time.monotonic()
    done = sweep(tmp_path / "sweep", *SLURM, *SMALL, waits, env=slurm.env | failing)
    assert done.cells[0]["verdict"] == "equivalent"
    assert 1 <= len((tmp_path / "asked").read_text()) <= math.log(1 + (time.monotonic() - before) / 6, 1.5)


def test_jobs_wait_for_a_place_where_the_site_limits_them(slurm, tmp_path):
    """The limit on an array's size is the cluster's own. One on queued jobs would need its accounting database."""
    limit = """
        [[ $1 == --test-only ]] && script=$(cat) || script=$(cat "$1")
        last=$(sed -n 's/^#SBATCH --array=0-\\([0-9]*\\).*/\\1/p' <<< "$script")
        if (( ${last:-0} < 3 && $(squeue -h -r | wc -l) + ${last:-0} >= LIMIT )); then
            echo "sbatch: error: QOSMaxSubmitJobPerUserLimit" >&2; exit 1
        fi
        [[ $1 == --test-only ]] && exec $real "$@" <<< "$script"
        exec $real "$@"
    """
    env, folder = slurm.env | in_front(tmp_path, sbatch=limit), tmp_path / "sweep"
    grid = [*SLURM, *SMALL, "seed=range(5)", "hydra.launcher.cells_per_job=1", "--detach"]
    grid.append("hydra.launcher.additional_parameters.begin=now+3600")
    assert "takes no job from you" in sweep(folder, *grid, env=env | {"LIMIT": "0"}, status=2).done.stderr

    arguments, env = command(*sweep_arguments(folder, *grid)), os.environ | env | {"LIMIT": "3"}
    with subprocess.Popen(arguments, env=env, stdout=subprocess.PIPE, text=True) as driver:
        said, meanwhile = driver.stdout.readline() + driver.stdout.readline(), status(folder, slurm)
        slurm.run("scancel", "--user=root")
        said += driver.stdout.read()
    assert "2 jobs will be submitted as places come free" in said and "job ids: " in said
    assert meanwhile.count("waits for a place in the queue") == 2
    assert driver.returncode == 0 and status(folder, slurm).count("PENDING") == 2
    sweepgrad("cancel", folder, env=slurm.env)
    assert not slurm.queue()


def test_jobs_on_another_cluster_are_found_and_cancelled_there(slurm, tmp_path):
    """This cluster plays the other one, since --clusters needs an accounting database."""
    elsewhere = '[[ " $* " == *" --clusters=far "* ]] || exit 0; for a; do [[ $a == --clusters=* ]] || b+=("$a"); done'
    programs = {
        "sbatch": '[[ $1 == --test-only ]] && exit 0; sed /--clusters=far/d "$1" | $real',
        "squeue": f'{elsewhere}; echo "CLUSTER: far"; exec $real "${{b[@]}}"',
        "scancel": f'{elsewhere}; exec $real "${{b[@]}}"',
    }
    env, more = slurm.env | in_front(tmp_path, **programs), "hydra.launcher.additional_parameters."
    for _ in range(2):
        sweep(tmp_path / "sweep", *SLURM, *SMALL, more + "clusters=far", more + "hold=true", "--detach", env=env)
        assert len(slurm.queue()) == 1
    assert "Cancelled" in sweepgrad("cancel", tmp_path / "sweep", env=env).stdout and not slurm.queue()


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


@pytest.mark.thorough
def test_a_script_is_held_against_a_command_with_more_ranks(slurm, tmp_path):
    old, new = pairs.write("adam_for_adamw", tmp_path)
    keys = ["hydra/launcher=slurm", "hydra.launcher.ranks_per_node=2", f'script="{new}"', f'against="{old}"']
    (cell,) = sweep(tmp_path / "sweep", *keys, env=slurm.env).cells
    assert [line["name"] for line in cell["side_by_side"] if line["answer"] == "differs"] == ["optimizer"]
