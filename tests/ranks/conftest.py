import cases
import pytest


@pytest.fixture(scope="session")
def run_anew(request, tmp_path_factory):
    """Runs a case on real ranks, checks its answer, and holds its recording against what was measured now.

    The chosen cases that have the same keys share one sweep, so that torch is imported once for all of them.
    """
    chosen = [item.callspec.params["case"] for item in request.session.items if "run_anew" in item.fixturenames]
    sweeps = {}

    def run(case):
        alike = tuple(c for c in chosen if (c.kind, c.keys) == (case.kind, case.keys))
        if alike not in sweeps:
            sweeps[alike] = cases.run(alike, tmp_path_factory.mktemp(case.kind) / "sweep")
        done = sweeps[alike]
        if request.config.getoption("--record"):
            case.record(done)
        case.check(cells := case.cells_in(done))
        recorded = case.unpack(tmp_path_factory.mktemp("recorded"))
        stale = f"The recording is out of date: ./run test tests/ranks --record -k {case.path.stem}"
        assert cases.observations(recorded, cases.judged(recorded)) == cases.observations(done.folder, cells), stale

    return run
