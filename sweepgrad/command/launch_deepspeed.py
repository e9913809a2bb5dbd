"""What DeepSpeed's launcher would do."""

from sweepgrad.command.launcher import Launch, options
from sweepgrad.errors import BadInput
from sweepgrad.spec import values

SWITCHES = (
    "module no_python no_local_rank no_ssh no_ssh_check force_multi save_pid elastic_training bind_cores_to_rank "
    "q quiet"
)
OPTIONS = (
    "h hostfile i include e exclude num_nodes min_elastic_nodes max_elastic_nodes num_gpus num_accelerators "
    "master_port master_addr node_rank launcher launcher_args enable_each_rank_log autotuning bind_core_list "
    "ssh_port venv_script log_level"
)


def deepspeed(launcher: str, launch: Launch) -> None:
    """Takes the launcher's options out of `launch.words`, and fills in what they say."""
    given, launch.words = options(launcher, launch.words, SWITCHES, OPTIONS)
    if "no_local_rank" not in given:
        launch.words.insert(2 if launch.words[0] == "-m" else 1, "--local_rank={local_rank}")
    each, included = given.get("num_gpus") or given.get("num_accelerators"), given.get("include") or given.get("i", "")
    if "{" in f"{each}{given.get('num_nodes')}":  # a placeholder, so the key world_size decides
        return
    hosts = [host.partition(":")[2] for host in included.split("@")]
    launch.nodes = values.integer(1)("--num_nodes", given.get("num_nodes", len(hosts)))
    if each:
        launch.ranks, launch.ranks_from = values.integer(1)("--num_gpus", each) * launch.nodes, f"--num_gpus {each}"
    elif all(hosts):
        launch.ranks, launch.ranks_from = sum(gpus.count(",") + 1 for gpus in hosts), f"--include {included}"
        launch.variables |= {"CUDA_VISIBLE_DEVICES": hosts[0]} if len(hosts) == 1 else {}
        return
    else:
        ranks, launch.ranks_from = launch.one_for_each_gpu()
        launch.ranks = ranks * launch.nodes
    if given.keys() & {"exclude", "e"}:
        raise BadInput("deepspeed's --exclude cannot be followed. Name the GPUs to use, as in --include localhost:0,1.")
    if given.keys() & {"hostfile", "h"}:
        launch.notes.append("The hostfile is not read. Give --num_nodes, or the ranks with --world-size.")
    if launch.nodes > 1:
        launch.ranks_from += f", on each of {launch.nodes} nodes"
