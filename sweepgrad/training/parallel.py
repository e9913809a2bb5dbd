"""Put a cell's model under DDP or FSDP, compiled or not, or say why that cannot be."""

import contextlib
import dataclasses
from typing import Any

import torch.distributed as dist

from sweepgrad.folder.round import AGAIN_PHASE, Heartbeat
from sweepgrad.folder.store import CellFolder
from sweepgrad.runtime.group import Group
from sweepgrad.runtime.randomness import seed_all
from sweepgrad.runtime.snapshot import Snapshot
from sweepgrad.spec.cell import Cell, Skip
from sweepgrad.training import compiling
from sweepgrad.training.blocks import find_blocks
from sweepgrad.training.data import Feed
from sweepgrad.training.ddp import Replicated
from sweepgrad.training.fsdp import Sharded, ShardingRefused
from sweepgrad.training.preflight import Preflight
from sweepgrad.training.replica import Objective, Replica


class CellSkipped(Exception):
    """Every rank raises it, with the same Skip."""

    def __init__(self, id: str, text: str) -> None:
        self.skip = Skip(id, text)


def parallelize(
    objective: Objective, cell: Cell, feed: Feed, preflight: Preflight, folder: CellFolder, heartbeat: Heartbeat
) -> Replica:
    group = feed.group
    if cell.compile and group.sum([float(compiling.lacks_a_compiler(group.device))])[0]:
        raise CellSkipped("no_compiler", "torch.compile needs a C++ compiler, and found none. Install g++, or set CXX.")
    replica: Replica
    if cell.parallel == "fsdp":
        replica = _sharded(objective, feed, preflight, folder, heartbeat)
    else:
        replica = Replicated(objective, group, preflight.arrives_twice)
    if cell.compile:
        replica.compiled = dataclasses.replace(objective.task, loss=compiling.compile(objective.task.loss))
    return replica


def _sharded(
    objective: Objective, feed: Feed, preflight: Preflight, folder: CellFolder, heartbeat: Heartbeat
) -> Sharded:
    group = feed.group
    if group.device.type == "cuda" and group.ranks_share:
        raise CellSkipped("fsdp_on_shared_gpus", "FSDP needs NCCL, and so a GPU for each rank. Try device=cpu.")
    if preflight.changes_weights:
        raise CellSkipped(
            "fsdp_changed_weights",
            "The forward changes weights, as Embedding(max_norm) or a clamp does. Under FSDP it would change only a "
            "copy that is then thrown away. Use parallel=ddp.",
        )
    spare, blocks = feed.spare(), []
    if not group.sum([float(folder.one_block_file.exists())])[0]:
        snapshot = Snapshot(objective.model, weights=False)
        seed_all("try out")
        # A model that runs only under autocast is sharded as one block.
        with contextlib.suppress(RuntimeError):
            blocks = find_blocks(objective.model, lambda: objective(spare.batch))
        snapshot.restore()
        blocks = blocks if _agreed(blocks, group) else []

    def give_up() -> None:
        folder.one_block_file.touch()
        heartbeat.announce(phase=AGAIN_PHASE)

    try:
        return Sharded(objective, group, blocks, spare, give_up)
    except ShardingRefused as error:
        raise CellSkipped("fsdp_refuses", f"FSDP cannot shard this model: {error}") from None


def _agreed(blocks: list[str], group: Group) -> bool:
    every: list[Any] = [None] * group.rank_info.world_size
    dist.all_gather_object(every, blocks)
    return all(own == blocks for own in every)
