"""The limits in diagnosis/tolerances.py decide cases: with another value, the case gets another answer."""

import sys

import cases
import pytest

from sweepgrad.diagnosis import tolerances

CASES = {str(case): case for case in cases.every("scripts") + cases.every("tasks")}
PINNED = {
    "SAME_SUM": (10, "scripts/no_sync_throughout"),
    "SAME_WEIGHTS": (10, "scripts/weights_seeded_by_rank"),
    "LEAST_FACTOR": (10, "scripts/threshold_grows_with_ranks"),
    "ROUNDING": (1, "scripts/small_term_undivided"),
    "ROUNDING_OF_THE_WHOLE": (1e-3, "scripts/small_term_undivided"),
    "REPEATS": (1e9, "scripts/small_term_undivided"),
    "KINK": (0, "scripts/correct"),
    "EXACT": (0, "scripts/gathered_without_gradient"),
    "BLIND": (0, "tasks/plain"),
    "KINK_IN_A_TASK": (0, "tasks/plain"),
    "PRECISION": (1e4, "scripts/bf16_large_angles"),
    "LEAST_FLOOR": (0, "scripts/bf16_correct"),
    "LOST_PARAMETER": (0, "scripts/bf16_correct"),
    "STUCK": (1, "scripts/bf16_weights_and_small_steps"),
    "STATE": (1, "scripts/average_each_micro_batch"),
    "STATE_ROUNDING": (1e3, "scripts/average_each_micro_batch"),
    "METRIC": (1, "tasks/step_metrics"),
    "PRINTED": (10, "scripts/accuracy_of_rank_0"),
}


@pytest.mark.parametrize("name", PINNED)
def test_a_limit_decides_a_case(name, tmp_path, monkeypatch):
    value, case = PINNED[name][0], CASES[PINNED[name][1]]
    case.check(cases.judged(case.unpack(tmp_path / "usual")))
    usual = getattr(tolerances, name)
    for module in [module for key, module in sys.modules.items() if key.startswith("sweepgrad.diagnosis")]:
        if getattr(module, name, None) is usual:
            monkeypatch.setattr(module, name, value)
    with pytest.raises(AssertionError):
        case.check(cases.judged(case.unpack(tmp_path / "other")))
