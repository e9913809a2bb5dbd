"""The wheel, installed away from the checkout."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv

from driving import ROOT


def test_the_wheel_runs_from_another_folder_and_adds_nothing_generic(tmp_path):
    def run(*command, cwd=tmp_path):
        done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    checkout = shutil.copytree(
        ROOT, tmp_path / "checkout", ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "sweeps")
    )
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, checkout)
    shutil.rmtree(checkout)
    venv.create(tmp_path / "env")
    python = tmp_path / "env" / "bin" / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", *tmp_path.glob("*.whl"))
    (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    assert {path.name.partition("-")[0] for path in packages.iterdir()} == {"sweepgrad", "hydra_plugins"}
    sources = {path.relative_to(ROOT) for path in ROOT.glob("sweepgrad/**/*.py")}
    assert [path for path in sources if not (packages / path).exists()] == [], "List its package in pyproject.toml."

    # The dependencies come from this environment. A path in a .pth file does not bring its editable installs along.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert run(python, "-c", "import sweepgrad; print(sweepgrad.__file__)").startswith(str(packages))
    grid = ["experiment=accuracy_is_a_quarter", "world_size=2", "steps=2", "hydra.sweep.dir=sweep"]
    run(python.with_name("sweepgrad"), *grid)
    cells = json.loads((tmp_path / "sweep" / "results.json").read_text())["cells"]
    assert [cell["verdict"] for cell in cells] == ["equivalent", "differs"]
    assert (tmp_path / "sweep" / "report.html").stat().st_size > 10**6
