"""The training core on real ranks, against a loop that shares no code with it."""

import importlib
import math

import one_process
import pytest
import torch
from driving import TASKS, sweep

STEPS, BATCH, SIZE, MAX_NORM = 7, 16, 50, 0.3  # 50 = 3 x 16 + 2: the last batch has fewer examples than pieces
KINDS = ["plain", "ignored_labels", "unused_parameters", "class_weights"]
GRID = [
    f"steps={STEPS}",
    f"effective_batch={BATCH}",
    f"max_norm={MAX_NORM}",
    "save_weights=true",
]
GRID += ["lr=0.01", "schedule=linear", "eval_every=3"]


def file(kind):
    return f"{TASKS}/{kind}.py"


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    axes = [
        f"task={','.join(map(file, KINDS))}",
        f"+task_args.size={SIZE}",
        "world_size=2,3",
        "accum_steps=1,3",
        "sync=last,every",
        "exclude=accum_steps=1,sync=every",
    ]
    return sweep(tmp_path_factory.mktemp("training") / "sweep", *GRID, *axes)


@pytest.mark.parametrize("kind", KINDS)
def test_a_correct_cell_ends_with_the_weights_of_one_process(ran, kind, monkeypatch):
    monkeypatch.syspath_prepend(TASKS)
    own = importlib.import_module(kind).task(SIZE)
    model, rows = one_process.train(own, STEPS, BATCH, MAX_NORM)
    assert len(ran.where(task=file(kind))) == 6
    for cell in ran.where(task=file(kind)):
        one_process.assert_same(ran, cell, model, rows)
        if own.eval and kind != "class_weights":
            x, y = torch.utils.data.default_collate(own.eval)
            exact = {
                "loss": own.loss(model, (x, y)).item(),
                "accuracy": (model(x).argmax(1) == y).float().mean().item(),
            }
            assert cell["metrics"] == pytest.approx(exact, rel=1e-5)


def test_syncs_are_counted(ran):
    for cell in ran.where(task=file("plain")):
        syncs = cell["config"]["accum_steps"] if cell["config"]["sync"] == "every" else 1
        assert {row["syncs"] for row in ran.history(cell)[1:]} == {syncs}
        assert cell["syncs_per_step"] == syncs


def test_a_history_row_has_the_updates_figures(ran):
    history = ran.history(ran.cell(task=file("plain"), world_size=3, accum_steps=3, sync="last"))
    assert [row["step"] for row in history if "eval/accuracy" in row] == [0, 3, 6, 7]
    assert [row["examples_seen"] for row in history] == [0, 16, 32, 48, 50, 66, 82, 98]
    for row in history[1:]:
        assert row["clipped"] == (row["grad_norm"] > MAX_NORM)
        assert row["grad_norm_clipped"] == pytest.approx(min(row["grad_norm"], MAX_NORM), rel=1e-4)
        assert row["grad_norm"] <= sum(row["rank_grad_norms"]) / 3 * 1.0001
        assert row["lr"] == pytest.approx(0.01 * (1 - (row["step"] - 1) / STEPS))
        assert (row["tokens"], row["loss_scale"], row["skipped"]) == (row["effective_batch"], 1, False)
    assert history[4]["rank_grad_norms"][2] == 0  # Two examples were left for three ranks.


def numbers(done, cell):
    rows = [
        {name: value for name, value in row.items() if name not in ("step_seconds", "samples_per_second", "grad_error")}
        for row in done.history(cell)
    ]
    return rows, {name: value.tolist() for name, value in torch.load(done.path(cell) / "weights.pt").items()}


def test_neither_the_order_of_cells_nor_probing_changes_a_bit(tmp_path):
    common = [
        *GRID,
        f"task={','.join(map(file, ['dropout', 'batch_norm', 'augmented']))}",
        "world_size=3",
        "accum_steps=2",
        "amp=fp16",
    ]
    forward = sweep(tmp_path / "a", *common, "sync=last,never", "clip=after_sync,each_micro")
    backward = sweep(tmp_path / "b", *common, "clip=each_micro,after_sync", "sync=never,last", "probe=true,false")
    for cell in forward.cells:
        keys = cell["keys"]
        for probe in (True, False):
            assert numbers(backward, backward.cell(**keys, probe=probe)) == numbers(forward, cell)
        assert backward.cell(**keys, probe=True)["peak_memory_bytes"] == cell["peak_memory_bytes"]
    assert {cell["verdict"] for cell in backward.where(probe=False)} == {"inconclusive"}

    def order(done):
        cells = done.where(task=file("dropout"), probe=True)
        return [
            cell["id"] for cell in sorted(cells, key=lambda cell: (done.path(cell) / "record.json").stat().st_mtime_ns)
        ]

    assert order(backward)[0] == order(forward)[-1] and order(backward)[-1] == order(forward)[0]


def test_the_built_in_tasks_learn_and_report_their_own_memory(tmp_path):
    axes = ["task=text,digits", "+task_args.width=64,32", "exclude=task=text,task_args.width=64", "accum_steps=1,100"]
    done = sweep(tmp_path / "sweep", *axes, "world_size=2", "reference=none")
    for cell in done.where(accum_steps=1):
        first = done.history(cell)[0]
        assert cell["metrics"]["loss"] < 0.7 * first["eval/loss"]
        assert cell["metrics"]["accuracy"] > max(0.2, 2 * first["eval/accuracy"])
        assert math.isfinite(cell["samples_per_second"])
    wide, narrow = (done.cell(task="digits", width=width, accum_steps=1)["peak_memory_bytes"] for width in (64, 32))
    weights = 4 * (64 * 32 + 32 + 32 * 10 + 10)
    assert 4 * weights < narrow < 12 * weights and narrow < 0.7 * wide  # weights, gradient and Adam's two moments
    for cell in done.where(accum_steps=100):
        assert cell["verdict"] == "skipped" and "64 examples cannot fill 200 pieces" in cell["reason"]
