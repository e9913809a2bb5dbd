import pytest
from driving import Sweep, sweepgrad


@pytest.fixture
def audit(tmp_path):
    """Runs `sweepgrad audit` in the test's folder."""

    def run(*arguments, status=0):
        done = sweepgrad("audit", "--dir=sweep", "--set=wandb.mode=disabled", *arguments, cwd=tmp_path)
        assert done.returncode == status, done.stdout + done.stderr
        return Sweep(tmp_path / "sweep", done)

    return run
