"""The cases in tests/causes/scripts, run anew. Choose one with -k, and add --record to keep what it measured."""

import cases
import pytest


@pytest.mark.parametrize("case", cases.every("scripts"), ids=str)
def test_a_script(run_anew, case):
    run_anew(case)
