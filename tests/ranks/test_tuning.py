"""One small search on real ranks. tests/unit/test_tune.py has its decisions."""

import json

import made_up
import pytest
from driving import TASKS, sweepgrad

from sweepgrad import Tuning, tune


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
    assert list(found.seconds) == ["data", "compute", "communication", "optimizer"]
    assert json.loads((folder / "tune.json").read_text())["best"]["settings"] == layout
    shown = [done.stdout, sweepgrad("report", folder).stdout, (folder / "report.html").read_text()]
    assert all("Best layout: world_size=2 accum_steps=2 amp=fp32" in text for text in shown)

    assert tune(dir=folder, **keys, **layout).best == found.best  # Nothing is timed again.

    made_up.sweep(folder, lambda cell: {})
    with pytest.raises(ValueError, match="no answer"):
        Tuning.load(folder)
