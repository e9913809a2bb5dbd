"""Try a task out once, outside DDP, to learn what the training core and the probes must allow for."""

import math
from dataclasses import dataclass

import torch

from sweepgrad.errors import TaskError
from sweepgrad.runtime import randomness, terms
from sweepgrad.runtime.group import Group
from sweepgrad.runtime.numerics import DTYPES
from sweepgrad.runtime.snapshot import Snapshot
from sweepgrad.training.data import GlobalBatch
from sweepgrad.training.loader import MicroBatch
from sweepgrad.training.replica import Arrivals, Objective


@dataclass(frozen=True)
class Preflight:
    """Each holds on all ranks if it was seen on any."""

    arrives_twice: bool  # weights are shared between reentrant checkpoints
    collectives: bool  # the loss talks to other ranks, so no rank may call it alone
    draws: bool  # the loss draws random numbers
    changes_weights: bool  # a forward writes to weights, as Embedding(max_norm) does
    unrepeatable: bool  # the same seeds, weights and batch gave another loss
    named: bool  # the loss has named terms
    for_the_log: dict[str, str]  # this rank's terms that look like figures to log: "the sum" or "constant"
    hidden_generators: list[torch.Generator]  # this rank's loss drew from them, and no search of the task found them


def run_preflight(objective: Objective, update: GlobalBatch, amp: str, group: Group) -> Preflight:
    snapshot, dtype = Snapshot(objective.model), DTYPES[amp]
    trainable = [p for p in objective.parameters() if p.requires_grad]
    arrivals, listener = Arrivals(trainable), randomness.Listener()

    def forward(micro: MicroBatch) -> torch.Tensor:
        randomness.seed_all("try out")
        with torch.autocast(group.device.type, dtype, enabled=dtype is not None):
            means = objective(micro.batch)
        names.update(means)
        for_the_log.update(_for_the_log(means) if len(means) > 1 else {})
        return sum(terms.counted(means, micro.counts).values(), terms.zero(group.device))

    storages = {p: p.untyped_storage() for p in objective.parameters() if p.layout == torch.strided}
    names: set[str] = set()
    for_the_log: dict[str, str] = {}
    micro, drew = MicroBatch(None, {}), False
    for micro in (micro for micro in update.micro_batches if micro.batch is not None):
        snapshot.restore()
        randomness.seed_all("try out")
        before = randomness.state()
        with listener:
            loss = forward(micro)
        drew = randomness.state() != before or bool(listener.generators)
        loss.backward()
        if any(p.grad is not None and p.grad.is_sparse for p in trainable):
            raise TaskError("The model has sparse gradients, which torch cannot clip. Build it with sparse=False.")
        if arrivals.counts:
            break
    # A write counts even if it has left the values as they were, as a clamp does at first.
    changed = any(
        own._cdata in listener.written or own._cdata != randomness.address_of(p) for p, own in storages.items()
    )
    known = {getattr(generator, "_cdata", None) for generator in randomness.OWN_GENERATORS}
    hidden = [generator for address, generator in listener.generators.items() if address not in known]
    randomness.OWN_GENERATORS += hidden
    losses = []
    for _ in range(2):
        snapshot.restore()
        losses.append(float(forward(micro).detach()))
    first, second = losses
    snapshot.restore()
    noise = 1e-6 if group.device.type == "cpu" else 1e-3
    unrepeatable = math.isfinite(first) and not math.isclose(first, second, rel_tol=noise)
    twice = max(arrivals.counts.values(), default=0) > 1
    seen = [
        bool(arrivals.counts),
        twice,
        listener.collectives,
        drew,
        changed,
        unrepeatable,
        bool(names - {terms.UNNAMED}),
    ]
    has_gradient, twice, collectives, drew, changes, unrepeatable, named = (
        total > 0 for total in group.sum([float(flag) for flag in seen])
    )
    if update.count and not has_gradient:
        raise TaskError("Task.loss returned a tensor with no gradient for any parameter. Do not detach it.")
    return Preflight(twice, collectives, drew, changes, unrepeatable, named, for_the_log, hidden)


def _for_the_log(means: terms.Terms) -> dict[str, str]:
    values = {name: value for name, mean in means.items() if 0 < abs(value := float(mean.detach())) < math.inf}
    trained = {name: value for name, value in values.items() if means[name].requires_grad}
    sums = [name for name, value in trained.items() if math.isclose(2 * value, sum(trained.values()), rel_tol=1e-5)]
    return dict.fromkeys(values.keys() - trained.keys(), "constant") | dict.fromkeys(sums[:1], "the sum")
