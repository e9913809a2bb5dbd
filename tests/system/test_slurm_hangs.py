"""Ranks on two nodes whose collectives do not match."""

import cluster
import pytest
from driving import SUPPORT, causes, sweep


@pytest.mark.thorough
def test_a_mismatch_across_nodes_is_named(tmp_path):
    if reason := cluster.unavailable():
        pytest.skip(reason)
    scripts = "script=" + ",".join(f'"parting.py {way} 8"' for way in ("barrier", "sizes", "groups", "exits"))
    keys = ["hydra/launcher=slurm", "hydra.launcher.ranks_per_node=1", "world_size=2", "infer=none"]
    with cluster.running() as slurm:
        done = sweep(tmp_path / "sweep", scripts, *keys, cwd=SUPPORT / "scripts", env=slurm.env, status=1)
    assert [causes(cell) for cell in done.cells] == [["collective_mismatch"]] * 4
