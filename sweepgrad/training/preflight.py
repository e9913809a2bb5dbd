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

REPEAT_NOISE = {
    "cpu": 1e-6,
    "cuda": 1e-3,
}  # relative, of a loss that is computed twice. A GPU's sums have no fixed order.
SUM_ROUNDING = 1e-5  # relative, between a term and the sum of the others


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
    arrivals, watcher = Arrivals(trainable), randomness.OpWatcher()

    def forward(micro: MicroBatch) -> torch.Tensor:
        randomness.seed_all("try out")
        with torch.autocast(group.device.type, dtype, enabled=dtype is not None):
            means = objective(micro.batch)
        names.update(means)
        if len(means) > 1:
            for_the_log.update(_for_the_log(means))
        return sum(terms.counted(means, micro.counts).values(), terms.zero(group.device))

    storages = {p: p.untyped_storage() for p in objective.parameters() if p.layout == torch.strided}
    names: set[str] = set()
    for_the_log: dict[str, str] = {}
    micro, drew = MicroBatch(None, {}), False
    for micro in (micro for micro in update.micro_batches if micro.batch is not None):
        snapshot.restore()
        randomness.seed_all("try out")
        before = randomness.state()
        with watcher:
            loss = forward(micro)
        drew = randomness.state() != before or bool(watcher.generators)
        loss.backward()
        if any(p.grad is not None and p.grad.is_sparse for p in trainable):
            raise TaskError("The model has sparse gradients, which torch cannot clip. Build it with sparse=False.")
        if arrivals.counts:
            break
    # A write counts even if it has left the values as they were, as a clamp does at first.
    changed = any(
        own._cdata in watcher.written or own._cdata != randomness.address_of(p) for p, own in storages.items()
    )
    known = {getattr(generator, "_cdata", None) for generator in randomness.OWN_GENERATORS}
    hidden = [generator for address, generator in watcher.generators.items() if address not in known]
    randomness.OWN_GENERATORS += hidden
    losses = []
    for _ in range(2):
        snapshot.restore()
        losses.append(float(forward(micro).detach()))
    first, second = losses
    snapshot.restore()
    repeats = math.isclose(first, second, rel_tol=REPEAT_NOISE[group.device.type])
    seen = _on_any_rank(
        group,
        has_gradient=bool(arrivals.counts),
        arrives_twice=max(arrivals.counts.values(), default=0) > 1,
        collectives=watcher.collectives,
        draws=drew,
        changes_weights=changed,
        unrepeatable=math.isfinite(first) and not repeats,
        named=bool(names - {terms.UNNAMED}),
    )
    if not seen.pop("has_gradient") and update.count:
        raise TaskError("Task.loss returned a tensor with no gradient for any parameter. Do not detach it.")
    return Preflight(**seen, for_the_log=for_the_log, hidden_generators=hidden)


def _on_any_rank(group: Group, **flags: bool) -> dict[str, bool]:
    totals = group.sum([float(flag) for flag in flags.values()])
    return {name: total > 0 for name, total in zip(flags, totals, strict=True)}


def _for_the_log(means: terms.Terms) -> dict[str, str]:
    values = {name: value for name, mean in means.items() if 0 < abs(value := float(mean.detach())) < math.inf}
    trained = {name: value for name, value in values.items() if means[name].requires_grad}
    sums = [
        name for name, value in trained.items() if math.isclose(2 * value, sum(trained.values()), rel_tol=SUM_ROUNDING)
    ]
    return dict.fromkeys(values.keys() - trained.keys(), "constant") | dict.fromkeys(sums[:1], "the sum")
