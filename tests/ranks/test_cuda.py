"""These run on this machine's GPUs, or on two mock ones if it has none."""

import re

import mock_gpus
import pytest
import torch
from driving import SUPPORT, TASKS, causes, check, sweep

from sweepgrad.spec import machine

GPUS = torch.cuda.device_count() if torch.cuda.is_available() else 2
TASK = [f"task={SUPPORT}/tasks/on_gpu.py", "device=auto", "effective_batch=12", "steps=4"]


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    return {} if torch.cuda.is_available() else mock_gpus.environment(tmp_path_factory)


def log(done, cell):
    return (done.path(cell) / "rank0.log").read_text()


def test_verdicts_on_gpus_of_their_own_and_shared(env, tmp_path):
    sizes = f"world_size={','.join(map(str, sorted({min(2, GPUS), GPUS + 1})))}"
    done = sweep(tmp_path / "sweep", *TASK, sizes, "accum_steps=2", "clip=after_sync,each_micro", env=env)
    for cell in done.cells:
        faulty, shared = cell["config"]["clip"] == "each_micro", cell["config"]["world_size"] > GPUS
        assert (cell["verdict"], causes(cell)) == (("differs", ["clip_each_micro"]) if faulty else ("equivalent", []))
        assert cell["config"]["device"] == "cuda" and cell["hardware"] != "CPU" and cell["cpu_fallback"] is None
        assert (cell["backend"], "shared" in cell["timing_caveat"]) == ("gloo" if shared else "nccl", shared)
        if not faulty:
            assert cell["tolerance"] < 1e-4
            assert set(re.findall(r"evaluated in: (\w+)", log(done, cell))) == {"ieee"}
            assert ("cuda:nccl" in log(done, cell)) != shared
            # Rank 0's split check held the model in float64. Training then starts with none of that kept.
            assert int(re.findall(r"held back: (\d+)", log(done, cell))[-1]) < (2**22 if not env else 2**17)
    words = " ".join(done.done.stdout.split())
    assert f"Ran on {done.cells[0]['hardware']} with nccl" in words and "with gloo (2 cells: world_size=" in words


def test_a_cells_memory_is_its_own_and_it_resumes_with_each_tensor_where_it_was(env, tmp_path):
    grid = [*TASK, "max_norm=1,2,3", "+task_args.dies_at=3", "checkpoint_every_s=0", "save_weights=true"]
    (tmp_path / "died").touch()
    unbroken = sweep(tmp_path / "unbroken", *grid, env=env)
    peaks = [cell["peak_memory_bytes"] for cell in unbroken.cells]
    weights = torch.load(unbroken.path(unbroken.cells[0]) / "weights.pt")
    size = sum(weight.nbytes for weight in weights.values())
    assert 4 * size < min(peaks) <= max(peaks) < min(peaks) + size / 4 < 12 * size
    left_over = [int(re.findall(r"left over: (\d+)", log(unbroken, cell))[0]) for cell in unbroken.cells]
    assert max(left_over[1:]) < left_over[0] + size / 4
    gpus = {re.findall(r"runs on: (.+)", log(unbroken, cell))[0] for cell in unbroken.cells}
    assert (len(gpus) > 1) == any("side by side" in cell["timing_caveat"] for cell in unbroken.cells)
    assert not env or len(gpus) == min(2, machine.cores())
    assert weights["head.weight"].is_cpu and weights["head.weight"].data_ptr() == weights["also_head.weight"].data_ptr()

    (tmp_path / "died").unlink()
    sweep(tmp_path / "broken", *grid, "max_norm=1", env=env, status=1)
    resumed = sweep(tmp_path / "broken", *grid, "max_norm=1", env=env)
    torch.testing.assert_close(torch.load(resumed.path(resumed.cells[0]) / "weights.pt"), weights, rtol=0, atol=1e-4)


@pytest.mark.thorough
def test_users_tasks_in_low_precision(env, tmp_path):
    right = ("dropout", "unused_parameters", "reentrant_checkpointing", "fused_optimizer", "no_float64", "lazy_layer")
    tasks = ",".join(f"{name}.py" for name in (*right, "batch_norm", "in_batch_negatives", "gathered_negatives"))
    grid = [f"task={tasks}", "accum_steps=2", "amp=fp16", "effective_batch=24", "steps=3"]
    done = sweep(tmp_path / "sweep", "device=auto", *grid, cwd=TASKS, env=env)
    assert [causes(cell) or cell["verdict"] for cell in done.cells] == ["equivalent"] * 6 + [["batch_dependent"]] * 3
    assert {cell["config"]["device"] for cell in done.cells} == {"cuda"}


def test_a_script_on_gpus_of_its_own_and_shared(env, tmp_path):
    script = f'script="{SUPPORT}/scripts/on_gpu.py {{micro_batch}} {{accum_steps}} {{loss_norm}}"'
    ranks = [min(2, GPUS), GPUS + 1]
    grid = [
        script,
        "accum_steps=2",
        f"effective_batch={2 * ranks[0] * ranks[1]}",
        "steps=4",
        "device=auto",
        "hang_timeout_s=60",
    ]
    env = env and env | {"MOCK_CUDA_NAME": "Mock RTX 4090"}
    done = sweep(tmp_path / "sweep", *grid, f"world_size={ranks[0]},{ranks[1]}", env=env)
    assert [(cell["verdict"], cell["backend"]) for cell in done.cells] == [
        ("equivalent", "nccl"),
        ("equivalent", "gloo"),
    ]
    assert all(cell["tolerance"] < 0.01 and cell["hardware"] != "CPU" for cell in done.cells)
    assert f"{GPUS + 1} ranks shared" in " ".join(done.cells[1]["notes"])
    replays = [path.read_text() for path in (tmp_path / "sweep").glob("cells/**/*-rank0.log")]
    assert len(replays) > 2 and len({re.findall(r"drawn with no seed: (.*)", text)[0] for text in replays}) == 1
    assert not any("NCCL waits" in text for text in [*replays, log(done, done.cells[0])])
    faulty = sweep(tmp_path / "sweep", *grid, f"world_size={ranks[0]}", "loss_norm=undivided", env=env)
    assert causes(faulty.cells[0]) == ["gradient_scale"]


def test_fsdp_needs_a_gpu_for_each_rank(env, tmp_path):
    sizes = f"world_size={min(2, GPUS)},{GPUS + 1}"
    task = [f"task={SUPPORT}/tasks/blocks.py", "device=auto", "effective_batch=16", "steps=5", "reference=none"]
    own, shared = sweep(tmp_path / "sweep", *task, sizes, "parallel=fsdp", "accum_steps=2", "amp=fp16", env=env).cells
    assert (check(own, "gradient")["answer"], own["causes"], own["backend"]) == ("agrees", [], "nccl")
    assert min(own[f"{part}_seconds"] for part in ("compute", "communication", "optimizer")) > 0
    assert shared["verdict"] == "skipped" and "a GPU for each rank" in shared["reason"]
