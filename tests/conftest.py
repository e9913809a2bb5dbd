import os
import socket

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("cases", "driving")
settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--keep", metavar="FOLDER", help="keep the cases' runs there, and only judge those that it holds")
    parser.addoption("--fewer", action="store_true", help="run only some of the cases")


@pytest.fixture(scope="session", autouse=True)
def no_real_services(tmp_path_factory):
    """No test may find a real key, or reach a real server or cluster."""
    with pytest.MonkeyPatch.context() as patch, socket.socket() as held:
        held.bind(("127.0.0.1", 0))  # Nothing listens on it, and nothing else can.
        for name in [name for name in os.environ if name.startswith(("WANDB_", "SLURM_", "SBATCH_"))]:
            patch.delenv(name)
        home = tmp_path_factory.mktemp("wandb-home")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{held.getsockname()[1]}")
        patch.setenv("SWEEPGRAD_WANDB_WAIT_S", "60")  # W&B's worker has low priority, and other tests fill the cores.
        patch.setenv("SLURM_CONF", os.devnull)
        patch.setenv("NETRC", str(home / "netrc"))
        for name in ("CONFIG", "CACHE", "DATA"):
            patch.setenv(f"WANDB_{name}_DIR", str(home))
        yield
