"""The cases in tests/causes/scripts, run anew. Choose one with -k, and add --record to keep what it measured.

Those that watch a printed number are in a file of their own, so that two workers share them.
"""

import cases
import pytest


@pytest.mark.parametrize("case", [case for case in cases.every("scripts") if "watch" not in case.keys], ids=str)
def test_a_script(run_anew, case):
    run_anew(case)
