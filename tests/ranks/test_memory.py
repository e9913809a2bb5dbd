"""What sweepgrad itself adds to a rank's memory, as the kernel counts it, and to the peak that it reports."""

import os

import pytest
from driving import SUPPORT, TASKS, sweep

KEYS = ["reference=none", "optimizer=sgd", "steps=3"]  # SGD keeps no state that could hide the probes' copies.
TIED = [f"task={SUPPORT}/tasks/weighed.py:tied", "accum_steps=2", "effective_batch=4", *KEYS]
COPY_MIB = 24_000 * 512 * 4 / 2**20


def test_probes_take_at_most_six_copies_of_the_weights_and_are_given_up_if_those_are_not_free(tmp_path):
    (tmp_path / "hog").write_text(str(os.getpid()))
    full = {"PYTHONPATH": f"{SUPPORT}/little_memory", "HOG": f"{tmp_path}/hog"}
    (unprobed,) = sweep(tmp_path / "full", *TIED, "amp=bf16", env=full).cells
    (probed,) = sweep(tmp_path / "free", *TIED, "amp=bf16").cells
    assert unprobed["verdict"] == "inconclusive" and "No update was probed: that takes 188 MiB" in unprobed["reason"]
    assert unprobed["metrics"]["loss"] == probed["metrics"]["loss"]
    answers = {check["name"]: check["answer"] for check in probed["checks"]}
    assert (answers["gradient"], answers["splitting"]) == ("agrees", "agrees")
    assert COPY_MIB < probed["metrics"]["peak_mib"] - unprobed["metrics"]["peak_mib"] <= 6 * COPY_MIB


def test_a_ranks_memory_does_not_grow_with_its_micro_batches(tmp_path):
    keys = [f"task={SUPPORT}/tasks/weighed.py:many_tensors", *KEYS, "probe=false", "hydra.launcher.cells_at_once=1"]
    done = sweep(tmp_path / "sweep", *keys, "effective_batch=64", "accum_steps=2,64")
    few, many = (done.cell(accum_steps=steps)["metrics"]["peak_mib"] for steps in (2, 64))
    assert many - few < 20


def test_the_reported_peak_of_a_rank_does_not_grow_with_the_number_of_ranks(tmp_path):
    keys = [f"task={TASKS}/plain.py", *KEYS, "probe=false", "micro_batch=2", "effective_batch=12"]
    one, three = sweep(tmp_path / "sweep", *keys, "world_size=1,3").cells
    assert three["peak_memory_bytes"] == pytest.approx(one["peak_memory_bytes"], rel=0.1)
