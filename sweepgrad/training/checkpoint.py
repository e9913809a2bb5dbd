"""Save a cell between two updates, so that it can go on to the same result.

The schedule, the data position and the random streams all follow from the step, so they are not saved.
"""

import shutil
from typing import Any

import torch
import torch.distributed as dist

from sweepgrad.folder.files import read_json, replacing, size, write_json
from sweepgrad.folder.store import CellFolder
from sweepgrad.runtime.group import Group


def save(folder: CellFolder, group: Group, step: int, own: dict[str, Any], model: dict[str, Any], alike: bool) -> None:
    """`own` is this rank's state. `model` is the bulky part: if ranks are `alike`, only rank 0 writes it."""
    rank, place = group.seat.rank, folder.checkpoints / str(step)
    for name, state in ({"own": own, "model": model} if rank == 0 or not alike else {"own": own}).items():
        with replacing(place / f"{name}{rank}.pt") as file:
            torch.save(state, file)
    dist.barrier()
    if rank == 0:
        sizes = {path.name: size(path) for path in place.glob("*.pt")}
        write_json(folder.checkpoints / "latest.json", {"step": step, "files": sizes})
        for older in folder.checkpoints.iterdir():
            if older.is_dir() and older != place:
                shutil.rmtree(older)


def load(folder: CellFolder, group: Group) -> tuple[dict[str, Any], dict[str, Any]] | None:
    """(own, model); None on every rank unless the checkpoint and the history behind it are whole."""
    latest = read_json(folder.checkpoints / "latest.json")
    whole = False
    if latest is not None:
        place = folder.checkpoints / str(latest["step"])
        whole = {path.name: size(path) for path in place.glob("*.pt")} == latest["files"]
        whole = whole and (group.seat.rank > 0 or any(row["step"] == latest["step"] for row in folder.history()))
    if group.sum([float(not whole)])[0]:
        return None
    rank = group.seat.rank
    model = place / f"model{rank if (place / f'model{rank}.pt').exists() else 0}.pt"
    own, bulky = (torch.load(path, "cpu", weights_only=False) for path in (place / f"own{rank}.pt", model))
    return own, bulky


def on_the_host(weights: dict[str, Any]) -> dict[str, Any]:
    """Changes a state_dict so that it loads on a machine with no GPU. Tied weights stay one tensor."""
    copies: dict[object, torch.Tensor] = {}
    for name, value in weights.items():
        if isinstance(value, torch.Tensor) and value.is_cuda:
            place = (value.data_ptr(), value.shape, value.stride(), value.dtype) if not value.is_sparse else name
            weights[name] = copies.setdefault(place, value.cpu())
    return weights
