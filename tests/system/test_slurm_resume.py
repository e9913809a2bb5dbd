"""--resume-with, on two nodes of a real Slurm."""

import cluster
import pytest
import resume_cases
from driving import causes
from resume_cases import CASES


@pytest.mark.thorough
def test_each_nodes_files_reach_the_resumed_run(tmp_path):
    if reason := cluster.unavailable():
        pytest.skip(reason)
    cases = {name: CASES[name] for name in ("one_for_each_rank", "optimizer_on_rank_0")}
    with cluster.running() as slurm:
        cells = resume_cases.run(
            tmp_path, cases, "hydra/launcher=slurm", "hydra.launcher.ranks_per_node=1", env=slurm.env
        )
    for name, cell in cells.items():
        cases[name].check(cell)
    assert [causes(cell) for cell in cells.values()] == [[], ["resume_differs"]]
    assert cells["one_for_each_rank"]["verdict"] == "equivalent" and not (tmp_path / "out").exists()
