"""The cases in tests/causes/tasks, run anew. Choose one with -k, and add --record to keep what it measured."""

import cases
import pytest


@pytest.mark.parametrize("case", cases.every("tasks"), ids=str)
def test_a_task(run_anew, case):
    run_anew(case)
