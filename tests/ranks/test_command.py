"""The command as a whole process: what it imports, and what it draws on a terminal."""

import os
import pty
import re
import subprocess
import sys

import pytest
from config_folder import CHOSEN, write
from driving import ROOT, SCRIPTS, Sweep, command, sweep, sweep_arguments, sweepgrad, wait_for


def test_cuda_without_a_gpu_is_refused_and_the_driver_never_imports_torch(tmp_path):
    code = "import sys; from sweepgrad.cli import main; n = main(); assert 'torch' not in sys.modules; sys.exit(n)"

    def driver(*arguments):
        command = [sys.executable, "-c", "import os; os.environ['CUDA_VISIBLE_DEVICES'] = ''; " + code, *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)

    refused = driver("device=cuda")
    assert refused.returncode == 2 and "device=cuda is not valid" in refused.stderr
    whole = driver("task=digits", "steps=1")  # without -m, and with W&B left to choose its mode
    assert whole.returncode == 0 and "Verdict: equivalent." in whole.stdout, whole.stderr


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


def test_a_terminal_gets_a_live_display_of_a_search_whose_ranks_instantiate_targets(tmp_path):
    write(tmp_path)
    ours, theirs = pty.openpty()
    search = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=3", "hydra.sweeper.n_jobs=3", "best_by=loss"]
    drawn = ["model=glob(*)", "task_args.model.depth=1,9", "lr=interval(0.01,0.1)"]
    arguments = command(*sweep_arguments(tmp_path / "sweep", *CHOSEN, *search, *drawn))
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    screen = b""
    with (
        subprocess.Popen(arguments, stdout=theirs, stderr=theirs, cwd=tmp_path, env=environment) as driver,
        open(ours, "rb", 0) as terminal,
    ):
        os.close(theirs)
        with pytest.raises(OSError, match="Input/output"):
            while True:
                screen += terminal.read(4096)
    assert b"0/3 cells" in screen and b"\x1b[2K" in screen and b"[1/3]" not in screen and b"3 cells: " in screen
    found = Sweep(tmp_path / "sweep")
    ends = {(cell["keys"]["task_args.model.depth"], cell["verdict"]) for cell in found.cells}
    assert driver.returncode == 1 and ends == {(1, "equivalent"), (9, "failed")}
    assert f"best_value: {found.results['best']['mean']}" in (found.folder / "optimization_results.yaml").read_text()


WAITS = """
import os, pathlib, time, torch
model = torch.nn.Linear(1, 1, bias=False)
torch.nn.init.constant_(model.weight, 2.5)
optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
for step in range(3):
    model(torch.ones(1, 1)).mean().backward()
    time.sleep(0.6 * (step == 1))
    optimizer.step()
    optimizer.zero_grad()
    print("10%\\r\\x1b[1m100%\\x1b[0m", os.environ["Greeting"], step, flush=True)
    while step == 1 and not pathlib.Path("go").exists():
        time.sleep(0.05)
"""


def test_status_and_logs_of_a_script_that_is_running(tmp_path):
    (tmp_path / "train.py").write_text(WAITS)
    folder, keys = (
        tmp_path / "sweep",
        ["script=train.py", "steps=5", "files=in_place", "+hydra.job.env_set.Greeting=hi"],
    )
    with subprocess.Popen(command(*sweep_arguments(folder, *keys)), cwd=tmp_path, stdout=subprocess.DEVNULL):
        try:
            (log,) = wait_for(lambda: [log for log in folder.glob("cells/*/rank0.log") if "hi 1" in log.read_text()])
            status = sweepgrad("status", folder).stdout
            follower = subprocess.Popen(command("logs", "-f", folder), stdout=subprocess.PIPE, text=True)
            before = [follower.stdout.readline() for _ in range(3)]
        finally:
            (tmp_path / "go").touch()
    assert re.search(rf"^{log.parent.name} .* running 2/5 +2/5 +2.5$", status, re.MULTILINE), status
    assert before[1:] == ["100% hi 0\n", "100% hi 1\n"] and follower.communicate()[0] == "100% hi 2\n"
    (log.parent / "twin-rank0.log").write_text("in the replay\n")
    assert "in the replay" not in sweepgrad("logs", folder).stdout
    assert "twin-rank0.log) <==\nin the replay" in sweepgrad("logs", folder, log.parent.name).stdout
