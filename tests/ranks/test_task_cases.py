"""The cases in tests/causes/tasks, run anew. Choose one with -k, and add --record to keep what it measured."""

import cases


def pytest_generate_tests(metafunc):
    every = cases.every("tasks")
    metafunc.parametrize("case", cases.covering(every) if metafunc.config.getoption("--fewer") else every, ids=str)


def test_a_task(run_anew, case):
    run_anew(case)
