"""parallel=fsdp and compile=true on real ranks, against a loop that shares no code with them."""

import importlib
import shutil

import one_process
import pytest
import torch
from driving import SUPPORT, TASKS, check, sweep
from torch.distributed.checkpoint import FileSystemReader

STEPS, BATCH, MAX_NORM = 6, 16, 0.3  # The fourth update has two examples, so most micro-batches are empty.
KEYS = [f"steps={STEPS}", f"effective_batch={BATCH}", f"max_norm={MAX_NORM}", "lr=0.01", "save_weights=true"]
BLOCKS = [f"task={SUPPORT}/tasks/blocks.py", *KEYS]
SHARDED = {
    "plain": "applied to blocks.0, blocks.1 and blocks.2, and then",
    "penalty": "applied to blocks.0 and blocks.2, and then",
    "routed": "its blocks did not run alike for every batch",
}


def weights(done, cell):
    return torch.load(done.path(cell) / "weights.pt")


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    axes = [f"+task_args.kind={','.join(SHARDED)}", "world_size=2,3", "sync=last,every", "pair=world_size+sync"]
    return sweep(tmp_path_factory.mktemp("fsdp") / "sweep", *BLOCKS, "parallel=fsdp", "accum_steps=3", *axes)


@pytest.mark.parametrize("kind", SHARDED)
def test_fsdp_ends_with_the_weights_and_the_metrics_of_one_process(ran, kind, monkeypatch):
    monkeypatch.syspath_prepend(SUPPORT / "tasks")
    task = importlib.import_module("blocks").task(kind)
    model, rows = one_process.train(task, STEPS, BATCH, MAX_NORM)
    assert [cell["config"]["world_size"] for cell in ran.where(kind=kind)] == [2, 3]
    for cell in ran.where(kind=kind):
        one_process.assert_same(ran, cell, model, rows)
        held_out = task.loss(model, torch.utils.data.default_collate(task.eval)).item()
        assert cell["metrics"]["loss"] == pytest.approx(held_out, rel=1e-5)
        assert SHARDED[kind] in " ".join(cell["notes"])
        assert cell["syncs_per_step"] == {"last": 1, "every": 3}[cell["config"]["sync"]]


def test_the_parts_of_an_update_add_up_to_its_time(ran):
    for cell in ran.cells:
        timed = [row["step_seconds"] for row in ran.history(cell) if row.get("samples_per_second")]
        parts = [cell[f"{part}_seconds"] for part in ("compute", "communication", "optimizer")]
        assert min(parts) > 0 and sum(parts) == pytest.approx(sum(timed) / len(timed))
        assert cell["data_seconds"] > 0 and cell["compile_seconds"] is None


def test_fsdp_draws_ddps_dropout_thaws_a_block_and_resumes_from_its_shards_bit_for_bit(tmp_path):
    keys = [
        *BLOCKS,
        "world_size=2",
        "accum_steps=4",
        "+task_args.dropout=0.3",
        "checkpoint_every_s=0",
        "reference=none",
    ]
    keys += ["parallel=fsdp,ddp", "+task_args.dies_at=3,null", "exclude=parallel=ddp,task_args.dies_at=3"]
    keys += ["+task_args.kind=thaws"]
    broken = sweep(tmp_path / "sweep", *keys, status=1)
    (saved,) = broken.path(broken.cell(dies_at=3)).glob("checkpoints/2")
    stored = FileSystemReader(saved).read_metadata().state_dict_metadata
    assert [chunk.sizes[0] for chunk in stored["weights.blocks.0.layer.weight"].chunks] == [4, 3]
    done = sweep(tmp_path / "sweep", *keys)
    resumed, unbroken = (weights(done, done.cell(parallel="fsdp", dies_at=step)) for step in (3, None))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    torch.testing.assert_close(resumed, weights(done, done.cell(parallel="ddp")), rtol=0, atol=2e-6)
    for cell in done.cells:  # The block that thawed is probed too.
        assert cell["causes"] == [] and "in updates 1 to 3" in check(cell, "gradient")["detail"]


IMPOSSIBLE = """
import torch
from mlp import Net, cross_entropy, examples
from sweepgrad import Task

def scalar():
    def model():
        net = Net()
        net.temperature = torch.nn.Parameter(torch.ones(()))
        return net
    return Task(model, examples(16), cross_entropy)

def renormed():
    rows = [(y, y) for _, y in examples(16)]
    return Task(lambda: torch.nn.Embedding(6, 6, max_norm=100.0), rows, cross_entropy)
"""


def test_a_combination_that_cannot_exist_is_skipped_with_the_reason(tmp_path):
    (tmp_path / "impossible.py").write_text(IMPOSSIBLE)
    axes = ["parallel=fsdp,fsdp,ddp,fsdp,ddp", "clip=after_sync,after_sync,after_sync,each_bucket,each_shard"]
    axes += ["task=impossible.py:scalar" + ",impossible.py:renormed" * 4, "compile=false,false,true,false,false"]
    env = {"PYTHONPATH": str(TASKS), "CXX": "no-such-compiler"}
    done = sweep(tmp_path / "sweep", *axes, "pair=task+parallel+clip+compile", "reference=none", env=env)
    reasons = ["Change temperature", "forward changes weights", "C++ compiler", "no buckets", "no shards"]
    assert [cell["verdict"] for cell in done.cells] == ["skipped"] * 5
    assert [words for words, cell in zip(reasons, done.cells, strict=True) if words not in cell["reason"]] == []


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs g++")
def test_a_compiled_cell_ends_with_the_weights_of_one_process_and_compiling_is_not_timed(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(TASKS)
    model, rows = one_process.train(importlib.import_module("plain").task(56), STEPS, BATCH, MAX_NORM)
    keys = [f"task={TASKS}/plain.py", "+task_args.size=56", *KEYS, "schedule=linear", "compile=true", "world_size=2"]
    done = sweep(tmp_path / "sweep", *keys, "parallel=ddp,fsdp")
    for cell in done.cells:
        one_process.assert_same(done, cell, model, rows)
        # The fourth update has another shape. It is compiled anew, so it is not timed, and its graph is checked too.
        history = done.history(cell)
        assert history[4]["samples_per_second"] is None and history[6]["samples_per_second"]
        assert "compiled against uncompiled at updates 1" in check(cell, "gradient")["detail"]
        assert any(last in check(cell, "gradient")["detail"] for last in ("5 and 6:", "1 to 6:"))
        assert cell["compile_seconds"] > 0
