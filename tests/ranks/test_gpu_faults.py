"""GPUs that torch can see and cannot use as they seem, and what `doctor` says of a machine."""

import re

import mock_gpus
import pytest
import torch
from driving import TASKS, sweep, sweepgrad
from wandb_server import KEY, Server

from sweepgrad.sandbox.kernel import landlock

SMALL = [f"task={TASKS}/plain.py", "effective_batch=8", "steps=2"]


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    return mock_gpus.environment(tmp_path_factory)


def test_with_an_old_driver_cpu_cells_run_and_auto_says_why_it_took_the_cpu(env, tmp_path):
    done = sweep(tmp_path / "sweep", *SMALL, "device=cpu,auto", env=env | {"MOCK_CUDA_FAULT": "old_driver"})
    assert [(cell["verdict"], cell["hardware"]) for cell in done.cells] == [("equivalent", "CPU")] * 2
    chosen, fallen = (cell["cpu_fallback"] for cell in done.cells)
    assert chosen is None and "driver on your system is too old" in fallen and "Update the driver" in fallen
    assert done.done.stderr == f"sweepgrad: device=auto falls back to the CPU. {fallen}\n"
    for text in (done.done.stdout, (done.folder / "summary.md").read_text(), (done.folder / "report.html").read_text()):
        assert "Ran on CPU with gloo. device=auto fell back to the CPU: CUDA does not" in " ".join(text.split())


def test_doctor_names_the_build_for_a_card_that_this_one_has_dropped(env, tmp_path):
    env = env | {"MOCK_CUDA_FAULT": "no_kernels", "HOME": str(tmp_path.parent)}
    (tmp_path / "work").mkdir()
    done = sweepgrad("doctor", "wandb=off", f"hydra.sweep.dir={tmp_path}/kept", cwd=tmp_path / "work", env=env)
    said = " ".join(done.stdout.split())
    assert done.returncode == 1 and "FAIL GPUs The Mock V100 (cuda:0) runs no kernel" in said
    assert "sm_70, so install a build of torch 2.14 or older for CUDA 12.6" in said and "ok good cell" in said
    assert f"sweepgrad logs ~/{tmp_path.name}/kept" in said and (tmp_path / "kept").exists()


def test_doctor_passes_two_slices_of_one_card_with_gloo_and_leaves_nothing(env, tmp_path):
    with Server() as server:
        done = sweepgrad("doctor", cwd=tmp_path, env=env | server.env | {"MOCK_CUDA_FAULT": "mig"})
    states = {line[9:21].strip(): line[:9].strip() for line in done.stdout.splitlines()[3:-1] if line[:1].strip()}
    assert states.pop("protection") == ("ok" if landlock.version() else "note")
    assert states == dict.fromkeys(["GPUs", "all-reduce", "folder", "good cell", "bad cell", "W&B"], "ok"), done.stdout
    assert done.returncode == 0 and "2 ranks on 1 node, with gloo" in done.stdout and KEY not in done.stdout
    assert "Viewer" in server.operations and not server.projects and not list(tmp_path.iterdir())


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_doctor_says_why_there_is_no_gpu_when_one_is_asked_for(tmp_path):
    done = sweepgrad("doctor", "device=cuda", "wandb=off", cwd=tmp_path)
    said = " ".join(done.stdout.split())
    assert done.returncode == 1 and re.search(r"FAIL GPUs torch (sees no GPU|\S+ is a build for CPUs only)", said), said
