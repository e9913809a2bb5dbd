"""The scripts and tasks beside this file, on real ranks. Choose one with -k."""

import cases
import pairs
import pytest

from sweepgrad.diagnosis import explain
from sweepgrad.diagnosis.causes import CAUSES

EVERY = cases.every("scripts") + cases.every("tasks")
FEWER = cases.covering(cases.every("scripts")) + cases.covering(cases.every("tasks"))


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames and not metafunc.definition.get_closest_marker("parametrize"):
        metafunc.parametrize("case", FEWER if metafunc.config.getoption("--fewer") else EVERY, ids=str)


def test_a_case_gets_its_known_answer(case, ran, request):
    case.check(ran.judged_again() if request.config.getoption("--keep") else ran.cells)


def test_no_verdict_rests_on_a_cause(case, ran, monkeypatch):
    with_causes = ran.judged_again()
    monkeypatch.setattr(explain, "CAUSES", [])
    for usual, bare in zip(with_causes, ran.judged_again(), strict=True):
        assert (bare["verdict"], bare["checks"]) == (usual["verdict"], usual["checks"])
        assert [cause["id"] for cause in bare["causes"]] == ["unexplained"] * (usual["verdict"] == "differs")


def test_every_cause_has_a_case():
    expected = {word for case in EVERY for line in case.header("expect") for word in line.split()}
    expected |= {word for pair in pairs.PAIRS.values() for word in pair.get("answer", "").split()}
    assert {cause.id for cause in CAUSES} <= expected


@pytest.mark.parametrize("case", [cases.named(f"scripts/fp16_overflow{kind}") for kind in ("", "_fused")], ids=str)
def test_steps_that_overflow_are_counted_whoever_skips_them(case, ran):
    (cell,) = ran.cells
    assert cell["skipped_steps"] == 4


@pytest.mark.parametrize("case", [cases.named("scripts/correct")], ids=str)
def test_a_correct_scripts_error_is_far_below_its_limit(case, ran):
    (cell,) = ran.cells
    assert cell["grad_error"] < 1e-5 < cell["tolerance"]


@pytest.mark.parametrize("case", [cases.named("tasks/rare_ignored_label")], ids=str)
def test_a_rare_label_is_found_after_the_first_update_too(case, ran):
    assert max(cell["first_step"] for cell in ran.cells) > 1
