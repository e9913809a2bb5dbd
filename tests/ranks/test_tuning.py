"""Small searches on real ranks. tests/unit/test_tune.py has their decisions."""

import json
import statistics

import made_up
import pytest
from driving import TASKS, sweepgrad

from sweepgrad import Tuning, load, tune
from sweepgrad.report.speed import with_loading
from sweepgrad.spec import machine

SLEEPS = """
import time
import torch
import sweepgrad

def loss(model, batch):
    time.sleep(0.03)  # so that every layout is about as fast
    return model(batch[0]).float().square().mean()

def task():
    data = list(zip(torch.randn(64, 8)))
    return sweepgrad.Task(model=lambda: torch.nn.Linear(8, 4), train=data, loss=loss)
"""


def test_a_search_finds_the_layout_that_fits_saves_its_answer_and_resumes(tmp_path):
    keys = {"task": TASKS / "batch_does_not_fit.py", "effective_batch": 16, "steps": 8, "device": "cpu", "wandb": "off"}
    layout = {"world_size": 2, "accum_steps": 2, "amp": "fp32", "sync": "last", "parallel": "ddp", "compile": False}
    lines = [f"{key}={value}" for key, value in (keys | layout | {"world_size": "1,2"}).items()]
    done = sweepgrad("tune", *lines, "hydra.sweep.dir=out", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr

    found = Tuning.load(folder := tmp_path / "out")
    assert found.best.settings == layout and found.best.micro_batch == 4
    assert {one.outcome for one in found.candidates if one.settings.world_size == 1} == {"too_large"}
    assert next(cell for cell in found.results.cells if cell.id == found.best.cell).verdict == "equivalent"
    assert found.gain > 0 and found.scaling_efficiency == pytest.approx(found.gain / 2)
    record = json.loads((folder / "cells" / found.best.cell / "record.json").read_text())
    assert bool(record["ranks_shared"]) == (machine.cores() < 2)
    assert list(found.seconds) == ["data", "compute", "communication", "optimizer"]
    assert json.loads((folder / "tune.json").read_text())["best"]["settings"] == layout
    shown = [done.stdout, sweepgrad("report", folder).stdout, (folder / "report.html").read_text()]
    assert all("Best layout: world_size=2 accum_steps=2 amp=fp32" in text for text in shown)

    assert tune(dir=folder, **keys, **layout).best == found.best  # Nothing is timed again.

    made_up.sweep(folder, lambda cell: {})
    with pytest.raises(ValueError, match="no answer"):
        Tuning.load(folder)


def test_close_layouts_are_timed_again_and_the_answer_gives_the_median_run(tmp_path):
    (tmp_path / "task.py").write_text(SLEEPS)
    keys = {"task": tmp_path / "task.py", "effective_batch": 16, "steps": 12, "device": "cpu", "wandb": "off"}
    keys |= {"world_size": 1, "accum_steps": 1, "amp": ["fp32", "bf16"], "compile": False, "dir": tmp_path / "out"}
    found = tune(**keys)

    repeats = [cell for cell in load(tmp_path / "out/cells/timings").cells if cell.config.steps == 12]
    for one in found.candidates:
        runs = [cell for cell in repeats + found.results.cells if cell.config.amp == one.settings.amp]
        assert len(runs) in (3, 7) and not any(cell.timing_caveat for cell in runs)
        assert one.samples_per_second == statistics.median(map(with_loading, runs))
    assert len(found.candidates) == 2 and tune(**keys).candidates == found.candidates  # Nothing is timed again.
