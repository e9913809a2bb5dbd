"""A launch command, audited as it is pasted."""

import json
import shutil

from driving import ROOT, SUPPORT, Sweep, marked_processes, sweepgrad

from sweepgrad import run


def test_a_pasted_command_is_read_confirmed_and_compared(tmp_path):
    shutil.copy(SUPPORT / "scripts" / "configured.py", tmp_path)
    (tmp_path / "conf.json").write_text(config := '{"batch_size": 4}')
    options = ["--device=cpu", "--steps=4", "--dir=sweep", "--set=wandb.mode=disabled"]
    arguments = ["conf.json", "--grad_accum", 4, "--out", "ckpt-{epoch}.pt", "--api_key", key := "k3y" * 5]
    command = ["GREETING=a b", "torchrun", "--standalone", "--nproc_per_node", 2, "configured.py", *arguments]
    done = sweepgrad("audit", *options, *command, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr

    assert "accum_steps  2     --grad_accum 4, which counts all ranks" in done.stdout
    assert "Its twin is one process with conf.json:1: batch_size = 16, --grad_accum 1." in done.stdout
    cell = Sweep(tmp_path / "sweep").cell(world_size=2, accum_steps=2, effective_batch=16)
    assert cell["verdict"] == "equivalent" and cell["grad_error"] < 1e-5
    assert (tmp_path / "conf.json").read_text() == config
    shown = [(tmp_path / "sweep" / name).read_text() for name in ("results.json", "summary.md", "report.html")]
    assert not any(key in text for text in [done.stdout, done.stderr, *shown])


def test_the_looks_and_the_cells_share_one_process_which_ends_with_the_call(tmp_path, monkeypatch):
    monkeypatch.setenv("SWEEPGRAD_TEST_MARK", str(tmp_path))
    script = f"torchrun --nproc_per_node 2 {ROOT}/examples/loops/accumulate_and_clip.py --micro-batch 8 --accum-steps 4"
    for jobs in (3, 1):  # The second time, only the looks run, and their process is left waiting for a job.
        results = run(script=script, steps=3, dir=tmp_path, device="cpu", wandb={"mode": "disabled"})
        assert results.cells[0].verdict == "equivalent" and not marked_processes(str(tmp_path))
        states = [json.loads(path.read_text()) for path in tmp_path.glob("**/jobs/*/state.json")]
        assert len(states) >= jobs and len({state["pid"] for state in states}) == 1
        for folder in ("cells/looks", "jobs"):
            shutil.rmtree(tmp_path / folder, ignore_errors=True)
