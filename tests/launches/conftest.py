import shutil

import pytest
from driving import ROOT, Sweep, sweepgrad


@pytest.fixture
def job(tmp_path):
    """Writes train.py and these files, and audits the command. None of the files may change."""

    def run(files, *arguments, status=0, env=None):
        shutil.copy(ROOT / "tests/launches/loop.py", tmp_path / "train.py")
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
            (tmp_path / name).chmod(0o755)
        before = contents(tmp_path)
        done = sweepgrad("audit", "--dir=sweep", "--set=wandb.mode=disabled", *arguments, cwd=tmp_path, env=env)
        assert done.returncode == status, done.stdout + done.stderr
        assert "Traceback" not in done.stderr or status == 2
        assert contents(tmp_path) == before
        return Sweep(tmp_path / "sweep", done)

    return run


def contents(folder):
    paths = (path for path in folder.rglob("*") if "sweep" not in path.relative_to(folder).parts)
    return {path: path.is_file() and path.read_bytes() for path in paths}
