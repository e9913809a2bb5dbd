"""A task that uses every field, on real ranks, against a loop that shares no code with the training core."""

import importlib
import random

import numpy as np
import pytest
import torch
from driving import SUPPORT, causes, sweep

STEPS, BATCH, SIZE = 8, 16, 50  # two epochs, each of which ends with two examples


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    keys = [f"task={SUPPORT}/tasks/every_field.py", "epochs=2", f"effective_batch={BATCH}", "save_weights=true"]
    keys += ["lr=0.02", "weight_decay=0.5", "warmup_steps=2", "world_size=3", "accum_steps=2"]
    axes = ["+task_args.data=stream,disk,stream,disk,stream,disk", "num_workers=0,0,2,2,0,0"]
    axes += ["loss_norm=count,count,count,count,mean_of_means,undivided"]
    axes += [
        "metrics=gathered,gathered,gathered,gathered,padded,padded",
        "pair=task_args.data,num_workers,loss_norm,metrics",
    ]
    return sweep(tmp_path_factory.mktemp("fields") / "sweep", *keys, *axes)


def one_process(data, monkeypatch):
    monkeypatch.syspath_prepend(SUPPORT / "tasks")
    own = importlib.import_module("every_field")
    torch.manual_seed(0)
    model, examples = own.net(), own.examples(SIZE)
    weights, biases = ([p for p in model.parameters() if p.dim() == dim] for dim in (2, 1))
    optimizer = torch.optim.AdamW([{"params": weights, "weight_decay": 0.5}, {"params": biases, "weight_decay": 0}])
    batches, rows = [], []
    for epoch in range(2):
        by_index = [examples[index] for index in np.random.default_rng([0, epoch]).permutation(SIZE)]
        order = random.Random(epoch).sample(examples, SIZE) if data == "stream" else by_index
        batches += [order[start : start + BATCH] for start in range(0, SIZE, BATCH)]
    for done, batch in enumerate(batches):
        lr = 0.02 * min(1, (done + 1) / 2) * (1 + np.cos(np.pi * done / STEPS)) / 2
        for group in optimizer.param_groups:
            group["lr"] = lr
        terms = own.loss(model, torch.utils.data.default_collate(batch))
        terms = {f"loss/{name}": term for name, term in terms.items() if not term.isnan()}
        sum(terms.values()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        rows.append({"lr": lr, "loss": sum(terms.values()).item()} | {name: t.item() for name, t in terms.items()})
    x, y = torch.utils.data.default_collate(own.examples(37, seed=1))
    terms = {f"loss/{name}": term.item() for name, term in own.loss(model, (x, y)).items()}
    metrics = {"loss": sum(terms.values()), "median": model(x)[range(37), y].median().item(), "rows": 37}
    return model, rows, metrics | terms


@pytest.mark.parametrize("data", ["stream", "disk"])
def test_a_correct_cell_has_the_weights_curves_and_metrics_of_one_process(ran, data, monkeypatch):
    model, rows, metrics = one_process(data, monkeypatch)
    assert any("loss/size" not in row for row in rows)
    cells = ran.where(data=data, loss_norm="count")
    assert len(cells) == 2
    for cell in cells:
        assert (cell["verdict"], cell["unjudged"]) == ("equivalent", []), cell
        torch.testing.assert_close(torch.load(ran.path(cell) / "weights.pt"), model.state_dict(), rtol=0, atol=5e-6)
        curves = [{k: v for k, v in row.items() if k.split("/")[0] in ("lr", "loss")} for row in ran.history(cell)[1:]]
        assert curves == [pytest.approx(row, rel=1e-4) for row in rows]
        assert cell["metrics"] == pytest.approx(metrics, rel=1e-4) and list(cell["metrics"]) == list(metrics)
        assert (cell["config"]["steps"], cell["config"]["weight_decay"]) == (STEPS, 0.5)


def test_faults_are_named_with_named_terms_and_whole_set_metrics(ran):
    named = {"count": [], "mean_of_means": ["mean_of_means"], "undivided": ["gradient_scale"]}
    for cell in ran.cells:
        padded = cell["config"]["metrics"] == "padded"
        assert causes(cell) == named[cell["config"]["loss_norm"]] + ["metric_mismatch"] * padded
        assert cell["metrics"]["rows"] == (39 if padded else 37)


def test_the_speed_of_loading_is_measured_with_its_workers(ran):
    """An example takes at least 4 ms, on each of three ranks."""
    for workers in (0, 2):
        cell, most = (
            ran.cell(data="disk", num_workers=workers, loss_norm="count"),
            750 * max(1, workers),
        )
        assert most / 5 < cell["loading_samples_per_second"] <= most
        limits = cell["loading_samples_per_second"] < cell["samples_per_second"]
        assert ("loading the data would be the limit" in cell["timing_caveat"]) == limits
    reference = next(cell for cell in ran.results["references"] if cell["config"]["task_args"]["data"] == "disk")
    assert reference["timing_caveat"].startswith("loading the data would be the limit, at about")
    assert all(row["samples_per_second"] > 0 for row in ran.history(reference)[3:])
