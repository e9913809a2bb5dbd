"""Scripts with a known answer, audited on two real ranks with two micro-batches each."""

import os
import subprocess
import sys

import pytest
import torch
from driving import SCRIPTS, Sweep, causes, sweep, sweepgrad

LAYOUT = ["world_size=2", "accum_steps=2", "effective_batch=16"]
LOOP = "plain_loop.py --batch {micro_batch} --accum {accum_steps} --amp {amp} --with "

# What plain_loop.py is run with, and every cause that must be named.
IN_FP32 = {
    "nothing": [],
    "dropout": [],
    "unseeded": [],
    "workers": [],
    "fused": [],
    "penalty": [],
    "by_hand": [],
    "zero": [],
    "by_hand+syncs_in_step+no_clip": [],
    "by_hand+syncs_in_step+no_clip+sum_over_ranks": ["gradient_scale"],
    "compress": [],
    "sync_always": [],
    "no_sync_late": [],
    "divide_later": [],
    "clip_by_hand": [],
    "no_shuffle+no_set_epoch": [],
    "ragged_epoch": [],
    "ragged_epoch+plain_mean": [],
    "hand_written": [],
    "hand_written+dropout": [],
    "scripted": [],
    "label_noise": [],
    "sampler_only_in_ddp+hand_written": [],
    "sampler_only_in_ddp+penalty_each_time": ["gradient_scale"],
    "dropout+local_mean": ["metric_mismatch"],
    "dropout+schedule_on_rank_0": ["lr_schedule"],
    "kept_batch": ["effective_batch"],
    "no_sharding": ["duplicated_samples"],
    "own_shuffle": ["duplicated_samples"],
    "no_set_epoch": ["same_order_each_epoch"],
    "early_step": ["uneven_window"],
    "ragged_epoch+plain_mean+always_full": ["uneven_window"],
    "ragged_epoch+plain_mean+always_full+hand_written": ["uneven_window"],
    "ragged_epoch+drop_last_window": ["uneven_window"],
    "undivided": ["gradient_scale"],
    "undivided+dropout": ["gradient_scale"],
    "undivided+hand_written+dropout": ["gradient_scale"],
    "by_hand+sum_over_ranks": ["gradient_scale"],
    "penalty_each_time": ["gradient_scale"],
    "piece_mean": ["mean_of_means"],
    "local_count": ["mean_of_means"],
    "piece_mean+hand_written": ["mean_of_means"],
    "clear_each_time": ["gradients_dropped"],
    "never_clear": ["gradients_not_cleared"],
    "never_sync": ["ranks_not_synced"],
    "no_group": ["ranks_not_synced"],
    "by_hand+own_weights": ["ranks_not_synced"],
    "clip_each_time": ["clip_each_micro"],
    "clip_each_time+clip_by_hand": ["clip_each_micro"],
    "clamp": [],
    "clamp+clip_each_time": ["clip_each_micro"],
    "clamp_in_hook": ["clip_each_micro"],
    "by_hand+clip_early": ["clip_before_sync"],
    "by_hand+clip_early+clip_by_hand": ["clip_before_sync"],
    "bucket_clip": ["clip_before_sync"],
    "batch_norm": ["batch_dependent"],
    "negatives": ["batch_dependent"],
    "schedule_each_time": ["lr_schedule"],
    "local_hits": ["metric_mismatch"],
    "tamper": ["unexplained"],
    "other_threshold": ["unexplained"],
    "undivided+no_set_epoch+schedule_each_time": ["same_order_each_epoch", "gradient_scale", "lr_schedule"],
}
IN_FP16 = {
    "nothing": [],
    "fused+no_clip": [],
    "python_noise": [],
    "overflow": [],
    "overflow+fused": [],
    "ignores_amp": [],
    "hand_written": [],
    "no_unscale": ["clip_before_unscale"],
    "clip_by_hand": [],
    "no_unscale+clip_by_hand": ["clip_before_unscale"],
    "no_unscale+clamp": ["clip_before_unscale"],
    "clip_each_time": ["clip_each_micro"],
    "piece_mean+hand_written": ["mean_of_means"],
}


def audit(folder, commands, *overrides, status=0, env=None):
    scripts = ",".join(f'"{command}"' for command in commands.values())
    done = sweep(folder / "sweep", f"script={scripts}", *LAYOUT, *overrides, cwd=SCRIPTS, status=status, env=env)
    return dict(zip(commands, done.cells, strict=True))


def line_of(script, mark):
    lines = (SCRIPTS / script).read_text().splitlines()
    return f"{script}:{next(n for n, line in enumerate(lines, 1) if line.endswith(f'# line: {mark}'))}"


def outcome(cell):
    return cell["verdict"], causes(cell)


def expected(named):
    return "differs" if named else "equivalent", named


@pytest.fixture(scope="module")
def fp32(tmp_path_factory):
    return audit(tmp_path_factory.mktemp("fp32"), {name: LOOP + name for name in IN_FP32}, "watch=accuracy")


@pytest.fixture(scope="module")
def fp16(tmp_path_factory):
    return audit(tmp_path_factory.mktemp("fp16"), {name: LOOP + name for name in IN_FP16}, "amp=fp16")


@pytest.mark.parametrize("habits", IN_FP32)
def test_causes_in_fp32(fp32, habits):
    assert outcome(fp32[habits]) == expected(IN_FP32[habits]), fp32[habits]


@pytest.mark.parametrize("habits", IN_FP16)
def test_causes_in_fp16(fp16, habits):
    assert outcome(fp16[habits]) == expected(IN_FP16[habits]), fp16[habits]


def test_a_faulty_call_is_named_by_the_users_line(fp32, fp16):
    assert fp32["clear_each_time"]["causes"][0]["site"] == line_of("plain_loop.py", "clear")
    assert line_of("plain_loop.py", "clip") in fp16["no_unscale"]["causes"][0]["evidence"]
    assert (
        "2.00 times the reference's, which is the number of micro-batches" in fp32["undivided"]["causes"][0]["evidence"]
    )


def test_slow_habits_and_surprises_are_notes(fp32, fp16):
    assert fp32["nothing"]["notes"] == []
    assert "synced on every micro-batch" in fp32["sync_always"]["notes"][0]
    assert "covers the backward alone" in fp32["no_sync_late"]["notes"][0]
    assert "same dropout masks" in fp32["dropout"]["notes"][-1]
    assert "amp=fp16 was asked for" in fp16["ignores_amp"]["notes"][0]
    assert fp16["overflow"]["skipped_steps"] == fp16["overflow+fused"]["skipped_steps"] > 0


def test_a_scripts_cell_has_measured_figures(fp32):
    plain, kept = fp32["nothing"], fp32["kept_batch"]
    assert (plain["effective_batch"], kept["effective_batch"]) == (16, 32)
    assert (plain["syncs_per_step"], fp32["sync_always"]["syncs_per_step"], fp32["by_hand"]["syncs_per_step"]) == (
        1,
        2,
        1,
    )
    assert plain["metric_changes"] == {"accuracy": 0}
    assert plain["grad_error"] < 1e-5 < plain["tolerance"] < fp32["undivided"]["grad_error"]


def test_scripts_out_of_the_usual_mould(tmp_path):
    answers = {
        "sliced": ("equivalent", []),
        "time_first": ("equivalent", []),
        "closure": ("equivalent", []),
        "adversarial": ("equivalent", []),
        "own_noise": ("equivalent", []),
        "cycle": ("differs", ["same_order_each_epoch"]),
        "late_group": ("differs", ["ranks_not_synced"]),
        "same_rows": ("differs", ["duplicated_samples"]),
        "fsdp": ("inconclusive", []),
        "spawn": ("inconclusive", []),
        "compile": ("inconclusive", []),
        "two_optimizers": ("inconclusive", []),
    }
    commands = {way: f"-m other_ways {way} {{micro_batch}} {{accum_steps}}" for way in answers}
    cells = audit(tmp_path, commands | {way: LOOP + way for way in ("compile", "two_optimizers")})
    assert {way: outcome(cell) for way, cell in cells.items()} == answers
    for way, word in {
        "fsdp": "FSDP",
        "spawn": "own ranks",
        "compile": "compile",
        "two_optimizers": "optimizer",
    }.items():
        assert word in cells[way]["reason"]


def test_a_script_that_breaks_is_failed_with_its_own_output(tmp_path):
    ways = ("crash", "exit", "hang", "never_step", "wandb")
    cells = audit(tmp_path, {way: LOOP + way for way in ways}, "hang_timeout_s=8", status=1)
    errors = {way: cell["error"] for way, cell in cells.items()}
    assert [cell["verdict"] for cell in cells.values()] == ["failed"] * 4 + ["equivalent"]
    assert [errors[way]["rank"] for way in ways[:3]] == [1, 1, 1]
    assert "a mistake of the script's own" in errors["crash"]["exception"]
    assert f"starting in {SCRIPTS}" in errors["crash"]["traceback"]
    assert "exited with 7" in errors["exit"]["exception"]
    assert "Hung" in errors["hang"]["exception"] and "plain_loop.py" in errors["hang"]["traceback"]
    assert "never stepped" in errors["never_step"]["exception"]
    log = tmp_path / "sweep" / "cells" / cells["wandb"]["id"] / "rank0.log"
    assert "wandb is disabled: True" in log.read_text()


def short_form(tmp_path, *arguments, env=None):
    options = ["--dir", tmp_path / "sweep", "--set", "wandb.mode=off"]
    done = sweepgrad("audit", *options, *arguments, cwd=SCRIPTS, env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    return Sweep(tmp_path / "sweep", done)


def test_without_a_twin_the_audit_says_what_it_left_unjudged_and_changes_no_number(tmp_path):
    arguments = ["plain_loop.py", "--accum", "2", "--amp", "fp16", "--with", "dropout"]
    audited = short_form(tmp_path, "--world-size", 2, *arguments, env={"SAVE_WEIGHTS_TO": str(tmp_path / "audited")})
    (cell,) = audited.cells
    assert (cell["verdict"], audited.results["references"]) == ("inconclusive", [])
    assert "the gradient's scale" in cell["reason"] and "{micro_batch}" in cell["reason"]

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    environment = os.environ | {"SAVE_WEIGHTS_TO": str(tmp_path / "bare")}
    local = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run([*torchrun, *local, *arguments], cwd=SCRIPTS, env=environment, check=True, capture_output=True)
    torch.testing.assert_close(
        torch.load(tmp_path / "audited-2.pt"), torch.load(tmp_path / "bare-2.pt"), rtol=0, atol=0
    )


def test_without_a_twin_a_fault_is_still_found_and_steps_stops_the_script(tmp_path):
    audited = short_form(tmp_path, "--world-size=2", "--steps=3", "plain_loop.py", "--accum=2", "--with=piece_mean")
    assert causes(audited.cells[0]) == ["mean_of_means"]
    assert [row["step"] for row in audited.history(audited.cells[0])] == [1, 2, 3]


def test_data_parallel_is_one_process(tmp_path):
    arguments = ["--batch", "{micro_batch}", "--accum", "{accum_steps}", "--with", "no_group+data_parallel"]
    audited = short_form(
        tmp_path,
        "--world-size=2",
        "--micro-batch=8",
        "--accum-steps=2",
        "--effective-batch=16",
        "plain_loop.py",
        *arguments,
    )
    (cell,) = audited.cells
    assert cell["verdict"] == "equivalent" and "one process" in cell["notes"][0]
