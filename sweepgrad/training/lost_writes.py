"""Changes that FSDP drops with no error: an assignment to a DTensor's `.data`, and a write to a gathered copy."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from sweepgrad.ledger import Fact, Seen
from sweepgrad.measure.patching import LINES, user_site
from sweepgrad.measure.shards import Shard
from sweepgrad.runtime.shards import local

_found: dict[tuple[str | None, str | None], bool] = {}  # by site and parameter's name: whether it has been taken


@functools.cache
def _install() -> None:
    own: Any = torch._C.TensorBase.data

    def assign(tensor: Tensor, value: Tensor) -> None:
        own.__set__(tensor, value)
        if (site := user_site(), None) not in _found and _differ(local(tensor), local(value)):
            _found[site, None] = False

    DTensor.data = property(own.__get__, assign)  # type: ignore[assignment]


def watch() -> None:
    """From now on, for a new cell."""
    _install()
    _found.clear()


def look_at(shard: Shard) -> None:
    """While its parameter is gathered: this rank's part of the copy must still be the shard."""
    own, whole = shard.values().flatten(), shard.owner.unsharded_param.detach().flatten()
    if _differ(whole[shard.start :][: len(own)], own):
        _found.setdefault((None, str(shard.name({})).removeprefix("objective.model.")), False)


def _differ(one: Tensor, other: Tensor) -> bool:
    return one.shape != other.shape or not (torch.equal(one, other) or bool(other.isnan().any()))


def take(step: int) -> list[Fact]:
    """Those that are new in this update."""
    new = [key for key, taken in _found.items() if not taken]
    _found.update(dict.fromkeys(new, True))
    lines = [Fact(Seen.LINE, [site, LINES[site]]) for site, _ in new if site in LINES]
    return [Fact(Seen.WRITE_LOST, [step, name], site) for site, name in new] + lines
