"""What `torchrun` and `torch.distributed.launch` would do."""

import os

from sweepgrad.command.launcher import Launch, options
from sweepgrad.spec import values

SWITCHES = "standalone m module no_python run_path use_env virtual_local_rank"
OPTIONS = (
    "nproc_per_node nnodes node_rank master_addr master_port local_addr rdzv_backend rdzv_endpoint rdzv_id "
    "rdzv_conf max_restarts monitor_interval start_method event_log_handler role log_dir r redirects t tee "
    "local_ranks_filter duplicate_stdout_filters duplicate_stderr_filters logs_specs numa_binding signals_to_handle "
    "shutdown_timeout"
)


def torchrun(launcher: str, launch: Launch) -> None:
    """Takes the launcher's options out of `launch.words`, and fills in what they say."""
    given, launch.words = options(launcher, launch.words, SWITCHES, OPTIONS)
    for name in ("nproc_per_node", "nnodes"):  # torchrun takes its defaults from these variables.
        if default := launch.variables.get(f"PET_{name.upper()}", os.environ.get(f"PET_{name.upper()}")):
            given.setdefault(name, default)
    if launcher == "torch.distributed.launch" and "use_env" not in given:
        launch.words.insert(2 if launch.words[0] == "-m" else 1, "--local-rank={local_rank}")
    nodes, each = given.get("nnodes", "1"), given.get("nproc_per_node")
    if "{" in f"{nodes}{each}":  # a placeholder, so the key world_size decides
        return
    launch.nodes = values.integer(1)("--nnodes", nodes.rpartition(":")[2])
    if each is None:
        ranks, launch.ranks_from = 1, f"{launcher}'s default"
    elif each.lower() in ("auto", "gpu", "cpu", "xpu"):
        ranks, launch.ranks_from = launch.one_for_each_gpu()
    else:
        ranks, launch.ranks_from = values.integer(1)("--nproc_per_node", each), f"--nproc_per_node {each}"
    launch.ranks = ranks * launch.nodes
    if launch.nodes > 1:
        launch.ranks_from += f", times --nnodes {launch.nodes}"
