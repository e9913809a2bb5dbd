"""Every case, judged in this process from what its ranks once measured. tests/ranks runs the same cases anew."""

import json

import cases
import pytest

from sweepgrad.diagnosis.causes import CAUSES
from sweepgrad.spec import source
from sweepgrad.spec.cell import Cell

CASES = cases.every("scripts") + cases.every("tasks")


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_recording_gets_the_known_answer(case, tmp_path, monkeypatch):
    plan = json.loads((case.unpack(tmp_path) / "sweep.json").read_text())
    entry = plan["entries"][plan["cells"][0]]
    monkeypatch.chdir(case.path.parent)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    edited = source.fingerprint(Cell.restore(entry["settings"])) != entry["source"]
    assert not edited, f"The case has changed. Record it again: ./run test tests/ranks --record -k {case.path.stem}"
    case.check(cases.judged(tmp_path))


def test_every_cause_has_a_case_and_every_recording_too():
    expected = {word for case in CASES for line in case.header("expect") for word in line.split()}
    assert {cause.id for cause in CAUSES} <= expected
    assert set((cases.HOME / "recordings").glob("*/*")) == {case.recording for case in CASES}


def recorded(name, tmp_path):
    (case,) = (case for case in CASES if str(case) == name)
    return cases.judged(case.unpack(tmp_path / name))


def test_a_fused_optimizer_skips_as_many_steps_as_the_scaler_does(tmp_path):
    (plain,), (fused,) = (recorded(f"scripts/fp16_overflow{kind}", tmp_path) for kind in ("", "_fused"))
    assert plain["skipped_steps"] == fused["skipped_steps"] > 0


def test_a_scripts_error_is_far_from_its_tolerance_on_both_sides(tmp_path):
    (right,), (wrong,) = (recorded(f"scripts/{name}", tmp_path) for name in ("correct", "undivided"))
    assert right["grad_error"] < 1e-5 < right["tolerance"] < wrong["grad_error"]


def test_a_rare_label_is_found_after_the_first_update_too(tmp_path):
    assert max(cell["first_step"] for cell in recorded("tasks/rare_ignored_label", tmp_path)) > 1
