"""These need a GPU, and skip without one."""

import pytest
import torch
from driving import SUPPORT, TASKS, causes, sweep

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def test_verdicts_on_a_gpu_alone_and_shared(tmp_path):
    gpus = torch.cuda.device_count()
    sizes = f"world_size={','.join(map(str, sorted({1, min(2, gpus), gpus + 1})))}"
    grid = [
        sizes,
        "accum_steps=2",
        "amp=fp32,bf16,fp16",
        "clip=after_sync,each_micro",
        "steps=10",
        "+task_args.dropout=0.1",
    ]
    for cell in sweep(tmp_path / "sweep", "device=cuda", *grid).cells:
        faulty = cell["config"]["clip"] == "each_micro"
        assert (cell["verdict"], causes(cell)) == (("differs", ["clip_each_micro"]) if faulty else ("equivalent", []))
        assert cell["config"]["device"] == "cuda" and cell["peak_memory_bytes"] > 0
        assert ("shared" in (cell["timing_caveat"] or "")) == (cell["config"]["world_size"] > gpus)


def test_users_tasks_on_a_gpu(tmp_path):
    tasks = "task=unused_parameters.py,reentrant_checkpointing.py,fused_optimizer.py,class_weights.py,batch_norm.py"
    done = sweep(tmp_path / "sweep", "device=cuda", tasks, "accum_steps=2", "amp=fp16", "steps=5", cwd=TASKS)
    assert [causes(cell) for cell in done.cells] == [[], [], [], [], ["batch_dependent"]]


def test_a_script_on_a_gpu(tmp_path):
    script = f'script="{SUPPORT}/scripts/on_gpu.py {{micro_batch}} {{accum_steps}} {{loss_norm}}"'
    done = sweep(
        tmp_path / "sweep", "device=cuda", script, "accum_steps=2", "loss_norm=count,undivided", "effective_batch=16"
    )
    assert [(cell["verdict"], causes(cell)) for cell in done.cells] == [
        ("equivalent", []),
        ("differs", ["gradient_scale"]),
    ]
