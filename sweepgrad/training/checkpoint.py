"""Save a cell between two updates, so that it can go on to the same result.

The schedule, the data position and the random streams all follow from the step, so they are not saved.
"""

import shutil
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from sweepgrad.folder.files import read_json, replacing, size, write_json
from sweepgrad.folder.store import CellFolder
from sweepgrad.runtime.group import Group
from sweepgrad.runtime.snapshot import is_dense, plain_attributes
from sweepgrad.training import sharded_checkpoint


def save(
    folder: CellFolder,
    group: Group,
    step: int,
    own: dict[str, Any],
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    alike: bool,
) -> None:
    """`own` is this rank's state. If ranks are `alike`, only rank 0 writes the model and the optimizer."""
    rank, place = group.rank_info.rank, folder.checkpoints / str(step)
    attributes = plain_attributes(model)
    on_the_cpu = [key for key, value in attributes.items() if getattr(value, "is_cpu", False)]
    trained = [p.requires_grad for p in model.parameters()]
    states = {"own": own | {"attributes": attributes, "on the host": on_the_cpu, "trained": trained}}
    if rank == 0 or not alike:
        bulky = {
            "weights": model.state_dict(),
            "buffers": dict(model.named_buffers()),  # A state_dict leaves out those that are not persistent.
            "optimizer": optimizer.state_dict(),
        }
        states["model"] = sharded_checkpoint.save(bulky, place)
    for name, state in states.items():
        with replacing(place / f"{name}{rank}.pt") as file:
            torch.save(state, file)
    dist.barrier()
    if rank == 0:
        write_json(folder.checkpoints / "latest.json", {"step": step, "files": _sizes(place)})
        for older in folder.checkpoints.iterdir():
            if older.is_dir() and older != place:
                shutil.rmtree(older)


def _sizes(place: Path) -> dict[str, int | None]:
    return {path.name: size(path) for kind in ("*.pt", "*.distcp", ".metadata") for path in place.glob(kind)}


def load(folder: CellFolder, group: Group, model: nn.Module) -> tuple[dict[str, Any], dict[str, Any]] | None:
    """Fills in the model, and returns this rank's own state and the optimizer's.

    None on every rank unless the checkpoint and the history behind it are whole.
    """
    latest = read_json(folder.checkpoints / "latest.json")
    whole = False
    if latest is not None:
        place = folder.checkpoints / str(latest["step"])
        whole = _sizes(place) == latest["files"]
        whole = whole and (group.rank_info.rank > 0 or any(row["step"] == latest["step"] for row in folder.history()))
    if group.sum([float(not whole)])[0]:
        return None
    rank = group.rank_info.rank
    file = place / f"model{rank if (place / f'model{rank}.pt').exists() else 0}.pt"
    own, bulky = (torch.load(path, "cpu", weights_only=False) for path in (place / f"own{rank}.pt", file))
    bulky = sharded_checkpoint.load(bulky, place, model)
    views = {name for name, buffer in model.named_buffers() if not is_dense(buffer)}
    model.load_state_dict({k: v for k, v in bulky["weights"].items() if k not in views}, strict=not views)
    for name, buffer in model.named_buffers():
        if name not in views:
            buffer.detach().copy_(bulky["buffers"][name])
    for (name, key), value in own["attributes"].items():
        moves = isinstance(value, torch.Tensor) and (name, key) not in own.get("on the host", ())
        vars(model.get_submodule(name))[key] = value.to(group.device) if moves else value
    for parameter, trained in zip(model.parameters(), own.get("trained", ()), strict=False):
        parameter.requires_grad_(trained)
    return own, bulky["optimizer"]


def on_the_host(weights: dict[str, Any]) -> dict[str, Any]:
    """Changes a state_dict so that it loads on a machine with no GPU. Tied weights stay one tensor."""
    copies: dict[object, torch.Tensor] = {}
    for name, value in weights.items():
        if isinstance(value, torch.Tensor) and value.is_cuda:
            place = (value.data_ptr(), value.shape, value.stride(), value.dtype) if not value.is_sparse else name
            weights[name] = copies.setdefault(place, value.cpu())
    return weights
