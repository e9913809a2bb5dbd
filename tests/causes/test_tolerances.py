"""The limits in diagnosis/tolerances.py decide cases: with another value, the case gets another answer."""

import sys

import cases
import pytest

from sweepgrad.diagnosis import tolerances

PINNED = {
    "SAME_SUM": (10, "scripts/clip_before_all_reduce"),
    "SAME_WEIGHTS": (10, "scripts/weights_seeded_by_rank"),
    "LEAST_FACTOR": (10, "scripts/idle_clip_given_a_summed_norm"),
    "ROUNDING": (1, "scripts/small_term_undivided"),
    "ROUNDING_OF_THE_WHOLE": (1e-3, "scripts/small_term_undivided"),
    "REPEATS": (1e9, "scripts/small_term_undivided"),
    "EXACT": (0, "scripts/gathered_without_gradient"),
    "BLIND": (0, "tasks/plain"),
    "KINK_IN_A_TASK": (0, "tasks/plain"),
    "PRECISION": (1e4, "scripts/bf16_large_angles"),
    "LEAST_FLOOR": (0, "scripts/bf16_correct"),
    "LOST_PARAMETER": (0, "scripts/bf16_correct"),
    "STUCK": (1, "scripts/bf16_weights_and_small_steps"),
    "STATE": (1, "scripts/average_each_micro_batch"),
    "ROUNDING_OF_A_WEIGHT": (1e3, "scripts/average_each_micro_batch"),
    "STANDARD_ERRORS": (1e3, "scripts/first_weights_follow_the_world_size"),
    "SAME_VALUES": (10, "scripts/module_swapped_on_several_ranks"),
    "SAME_SETTING": (1, "scripts/momentum_counts_micro_batches"),
    "STEP_OF_SHARDS": (10, "tasks/optimizer_reads_its_shard"),
    "METRIC": (1, "tasks/step_metrics"),
    "PRINTED": (10, "scripts/accuracy_of_rank_0"),
}


@pytest.mark.parametrize(("name", "case"), [(name, cases.named(case)) for name, (_, case) in PINNED.items()], ids=str)
def test_a_limit_decides_a_case(name, case, ran, monkeypatch):
    case.check(ran.judged_again())
    usual = getattr(tolerances, name)
    for module in [module for key, module in sys.modules.items() if key.startswith("sweepgrad.diagnosis")]:
        if getattr(module, name, None) is usual:
            monkeypatch.setattr(module, name, PINNED[name][0])
    with pytest.raises(AssertionError):
        case.check(ran.judged_again())
