"""The cases in tests/causes/scripts, run anew. Choose one with -k, and add --record to keep what it measured."""

import cases


def pytest_generate_tests(metafunc):
    every = cases.every("scripts")
    metafunc.parametrize("case", cases.covering(every) if metafunc.config.getoption("--fewer") else every, ids=str)


def test_a_script(run_anew, case):
    run_anew(case)
