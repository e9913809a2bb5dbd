"""The command as a whole process: what it imports, and what it draws on a terminal."""

import os
import pty
import subprocess
import sys

import pytest
from driving import ROOT, SCRIPTS, command, sweep, sweep_arguments


def test_cuda_without_a_gpu_is_refused_and_the_driver_never_imports_torch(tmp_path):
    code = "import sys; from sweepgrad.cli import main; n = main(); assert 'torch' not in sys.modules; sys.exit(n)"

    def driver(*arguments):
        command = [sys.executable, "-c", "import os; os.environ['CUDA_VISIBLE_DEVICES'] = ''; " + code, *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)

    refused = driver("device=cuda")
    assert refused.returncode == 2 and "device=cuda is not valid" in refused.stderr
    whole = driver("task=digits", "steps=1")  # without -m, and with W&B left to choose its mode
    assert whole.returncode == 0 and "1 cell: 1 equivalent" in whole.stdout, whole.stderr


def test_files_in_the_working_directory_do_not_replace_pythons_own_modules_but_a_task_may_import_them(tmp_path):
    for name in ("statistics", "random", "yaml", "submitit", "logging", "typing"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    (tmp_path / "profile.py").write_text("MINE = True")
    (tmp_path / "mine.py").write_text("from profile import MINE\n" + (ROOT / "examples" / "minimal.py").read_text())
    tasks = sweep(tmp_path / "tasks", "task=digits,mine.py", "steps=2", "wandb.mode=offline")
    script = sweep(tmp_path / "script", f"script={SCRIPTS}/correct.py {{micro_batch}} {{accum_steps}}", "steps=2")
    assert [cell["verdict"] for cell in tasks.cells + script.cells] == ["equivalent"] * 3


def test_a_batch_far_larger_than_the_data_is_skipped_at_once(tmp_path):
    (cell,) = sweep(
        tmp_path / "sweep", "task=digits", "effective_batch=1000000000", "accum_steps=1000000", "steps=3"
    ).cells
    assert cell["verdict"] == "skipped" and "accum_steps=1000000" in cell["reason"]


def test_a_terminal_gets_a_live_display(tmp_path):
    ours, theirs = pty.openpty()
    arguments = command(*sweep_arguments(tmp_path / "sweep", "task=digits", "steps=3", "seed=0,1"))
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    screen = b""
    with (
        subprocess.Popen(arguments, stdout=theirs, stderr=theirs, env=environment) as driver,
        open(ours, "rb", 0) as terminal,
    ):
        os.close(theirs)
        with pytest.raises(OSError, match="Input/output"):
            while True:
                screen += terminal.read(4096)
    assert driver.returncode == 0
    assert (
        b"0/2 cells" in screen
        and b"\x1b[2K" in screen
        and b"[1/2]" not in screen
        and b"2 cells: 2 equivalent" in screen
    )
