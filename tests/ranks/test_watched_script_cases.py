"""The rest of test_script_cases.py."""

import cases
import pytest


@pytest.mark.parametrize("case", [case for case in cases.every("scripts") if "watch" in case.keys], ids=str)
def test_a_script(run_anew, case):
    run_anew(case)
