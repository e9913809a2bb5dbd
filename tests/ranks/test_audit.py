"""Audits whose point is not a cause: scripts that break, scripts without a twin, and what the recorder leaves alone."""

import os
import subprocess
import sys

import torch
from driving import SCRIPTS, SUPPORT, Sweep, causes, sweep, sweepgrad


def test_a_script_that_breaks_is_failed_with_its_own_output(tmp_path):
    ways = ("crash", "exit", "hang", "never_step", "wandb")
    scripts = "script=" + ",".join(f'"breaks.py {way}"' for way in ways)
    done = sweep(tmp_path / "sweep", scripts, "world_size=2", "hang_timeout_s=8", cwd=SUPPORT / "scripts", status=1)
    cells = dict(zip(ways, done.cells, strict=True))
    errors = {way: cell["error"] for way, cell in cells.items()}
    assert [cell["verdict"] for cell in cells.values()] == ["failed"] * 4 + ["inconclusive"]
    assert [errors[way]["rank"] for way in ways[:3]] == [1, 1, 1]
    assert "a mistake of the script's own" in errors["crash"]["exception"]
    assert f"starting in {SUPPORT / 'scripts'}" in errors["crash"]["traceback"]
    assert "exited with 7" in errors["exit"]["exception"]
    assert "Hung" in errors["hang"]["exception"] and "breaks.py" in errors["hang"]["traceback"]
    assert "never stepped" in errors["never_step"]["exception"]
    assert "wandb is disabled: True" in (done.path(cells["wandb"]) / "rank0.log").read_text()


def audit(tmp_path, *arguments, env=None):
    options = ["--dir", tmp_path / "sweep", "--set", "wandb.mode=off", "--device", "cpu"]
    done = sweepgrad("audit", *options, *arguments, cwd=SCRIPTS, env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    return Sweep(tmp_path / "sweep", done)


def test_without_a_twin_the_audit_says_what_it_left_unjudged_and_changes_no_number(tmp_path):
    script = SUPPORT / "scripts" / "saves_weights.py"
    weights = {"WEIGHTS": str(tmp_path / "audited.pt")}
    audited = audit(tmp_path, "--world-size", 2, "--set", "files=in_place", "--set=infer=none", script, env=weights)
    (cell,) = audited.cells
    assert (cell["verdict"], audited.results["references"]) == ("inconclusive", [])
    assert "the gradient's scale" in cell["reason"] and "{micro_batch}" in cell["reason"]

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    environment = os.environ | {"WEIGHTS": str(tmp_path / "bare.pt")}
    local = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run([*torchrun, *local, script], env=environment, check=True, capture_output=True)
    torch.testing.assert_close(torch.load(tmp_path / "audited.pt"), torch.load(tmp_path / "bare.pt"), rtol=0, atol=0)


def test_without_a_twin_a_fault_is_still_found_and_steps_stops_a_module(tmp_path):
    audited = audit(tmp_path, "--world-size=2", "--steps=3", "--set=infer=off", "-m", "mean_of_means", 4, 2)
    assert causes(audited.cells[0]) == ["mean_of_means"]
    assert [row["step"] for row in audited.history(audited.cells[0])] == [1, 2, 3]


def test_replays_reach_the_end_of_a_long_epoch_and_leave_no_file_behind(tmp_path):
    work, mine = tmp_path / "work", ["best.pt", "model.safetensors", "older/best.pt", "optimizer.pt"]
    (work / "older").mkdir(parents=True)
    for name in mine:
        (work / name).write_text("mine")
    script = f'script="{SUPPORT}/scripts/keeps_checkpoints.py {{micro_batch}}"'
    done = sweep(tmp_path / "sweep", script, "world_size=2", "effective_batch=8", "steps=5", cwd=work)
    (cell,) = done.cells
    assert (cell["verdict"], cell["unjudged"]) == ("equivalent", [])
    logs = {name: (done.path(cell) / f"{name}rank0.log").read_text() for name in ("", "exact-", "twin-")}
    assert ["saved" in text for text in logs.values()] == [False, True, True]
    left = {str(path.relative_to(work)): path.is_dir() or path.read_text() for path in work.rglob("*")}
    assert left == dict.fromkeys(mine, "mine") | {"older": True}
    assert [path for path in done.path(cell).iterdir() if path.is_dir()] == []  # The weights and examples are gone.


def test_the_stand_in_answers_as_cuda_and_nccl_would(tmp_path):
    audited = audit(tmp_path, "--world-size=2", "--set=infer=none", SUPPORT / "scripts" / "uses_cuda.py")
    (cell,) = audited.cells
    assert [row["step"] for row in audited.history(cell)] == [1], (audited.path(cell) / "rank0.log").read_text()
    assert "CPUs stood in for the script's GPUs, and gloo for NCCL." in cell["notes"]
