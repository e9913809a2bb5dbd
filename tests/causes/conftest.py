import fcntl
import zlib
from pathlib import Path

import cases
import pytest
from driving import Sweep


@pytest.fixture
def ran(case, request, tmp_path_factory):
    """The case, run on real ranks.

    All chosen cases that have the same keys share one sweep, so that torch is imported once for them. All test
    processes share those sweeps.
    """
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if hasattr(request.config, "workerinput") else base
    home = Path(request.config.getoption("--keep") or shared / "cases").resolve()
    home.mkdir(parents=True, exist_ok=True)
    name = f"{case.kind}-{zlib.crc32(repr(sorted(case.keys.items())).encode())}"
    with open(home / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        sweeps = sorted(path.parent for path in home.glob(f"{name}-*/results.json"))
        if not any(case.cells_in(Sweep(folder)) for folder in sweeps):
            tests = [item for item in request.session.items if {"case", "ran"} <= set(item.fixturenames)]
            chosen = {item.callspec.params["case"] for item in tests}
            alike = [other for other in chosen if (other.kind, other.keys) == (case.kind, case.keys)]
            sweeps.append(home / f"{name}-{len(sweeps):03}")
            cases.run(sorted(alike, key=str), sweeps[-1])
    return next(cases.Ran(case, folder) for folder in reversed(sweeps) if case.cells_in(Sweep(folder)))
