"""A script's real run, and the search for its fastest layout."""

import json
import shlex

import cluster
import pytest
import torch
from driving import Sweep, first_and_thorough, sweep, sweepgrad, wait_for
from searching import TWO_RANKS, alone, with_the_scripts
from wandb_server import Server

REAL = ["probe=false", "files=in_place", "network=open"]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return alone(folder, f"{TWO_RANKS} train.py --compile"), torch.load(folder / "last.pt")["net"]


@pytest.mark.parametrize("interruption", first_and_thorough("requeue", "time limit"))
def test_a_preempted_script_goes_on_in_one_run_and_ends_with_the_weights_of_an_unbroken_one(
    tmp_path, unbroken, interruption
):
    if reason := cluster.unavailable():
        pytest.skip(reason)
    (hold := with_the_scripts(tmp_path) / "hold").touch()
    (tmp_path / "last.pt").write_text("some other run's, which must not be resumed from")
    keys = [f'script="{TWO_RANKS} train.py --compile --logger wandb"', "resume_with='--resume last.pt'", *REAL]
    keys += ["hydra/launcher=slurm", "hydra.launcher.ranks_per_node=1", "detach=true", "wandb.mode=online"]
    with cluster.running() as slurm, Server() as server:
        done = sweep(tmp_path / "sweep", *keys, env=slurm.env | server.env | {"HOLD": str(hold)})
        (cell,) = done.cells
        wait_for(lambda: cell["id"] in server.runs and 60 in server.runs[cell["id"]].steps)  # while it runs
        (job,) = slurm.queue()
        end = (
            ["scontrol", "requeue", job] if interruption == "requeue" else ["scancel", "--batch", "--signal=USR2", job]
        )
        slurm.run(*end)
        wait_for(lambda: job in slurm.run("squeue", "--noheader", "--states=PENDING", "--format=%i").split())
        hold.unlink()
        wait_for(lambda: not slurm.queue())
    numbers, weights = unbroken
    torch.testing.assert_close(torch.load(tmp_path / "last.pt")["net"], weights, rtol=0, atol=0)
    ((cell,), (run,)) = Sweep(done.folder).cells, server.stored.values()
    assert run.steps == [row["step"] for row in done.history(cell)] == list(range(1, 121)) and run.exit_code == 0
    assert [row["val/loss"] for row in run.history if "val/loss" in row] == numbers["val/loss"]
    assert all(row["effective_batch"] == 16 and row["grad_norm"] > 0 for row in run.history)
    assert cell["metrics"]["graphs"] == numbers["graphs"][0] > 0 and cell["examples_seen"] == 3 * 640
    assert (cell["verdict"], cell["config"]["micro_batch"]) == ("inconclusive", 8)


def test_tune_answers_with_the_users_own_command(tmp_path):
    command = f"{TWO_RANKS} train.py --batch_size 4 --accum_steps=2 --undivided"
    options = ["--dir=out", "--steps=12", "--accum-steps=1,2", "--set=wandb.mode=disabled"]
    done = sweepgrad("tune", *options, *shlex.split(command), cwd=with_the_scripts(tmp_path))
    assert done.returncode == 0, done.stdout + done.stderr
    answer = json.loads((tmp_path / "out/tune.json").read_text())
    ranks = answer["best"]["settings"]["world_size"]
    mended = f"{TWO_RANKS} train.py --batch_size {16 // ranks} --accum_steps=1 --undivided"  # To accumulate is wrong.
    assert answer["command"] == mended.replace("node 2", f"node {ranks}") and answer["command"] in done.stdout
    assert "Your own layout is not equivalent (gradient_scale)" in answer["caveats"][0]
    assert "recorder" not in done.stdout and answer["effective_batch"] == 16


def test_the_batch_loss_and_norm_are_right_in_any_style(tmp_path):
    styles = "+script_args.style=by_hand,scaled,workers,two_loaders,loader_to_evaluate,compiled_function"
    done = sweep(
        with_the_scripts(tmp_path) / "sweep", 'script="styles.py {style}"', styles, "probe=false", "infer=none"
    )
    for cell in done.cells:
        rows = done.history(cell)
        assert [row["step"] for row in rows] == list(range(1, 11)), cell["label"]
        for row in rows:
            assert row["loss"] == pytest.approx(row["own_loss"])
            assert row.get("grad_norm") == pytest.approx(row.get("own_norm"))
            # No module is called outside a compiled function, so its batch is not seen.
            assert row.get("effective_batch") == (None if "compiled" in cell["label"] else 12), cell["label"]
