"""Correct training scripts, put together from parts that a seed chooses.

Each is run as `loop.py MICRO_BATCH ACCUM_STEPS`, and trains alike in every layout that has UPDATE_SIZE examples in an
update. `step` counts the updates, `seen` the micro-batches, and `i` the micro-batches of an epoch or a window.
"""

import random
from dataclasses import dataclass
from textwrap import indent

from loop_models import MODELS
from loop_optimizers import CHANGES_BY_HAND, CLIPS, OPTIMIZERS, RATE_SCHEDULES, SCHEDULES

UPDATE_SIZE = 24  # It splits evenly in every layout, and half of it splits evenly over the ranks.
LENGTHS = [(1, 14), (1, 24), (2, 6), (2, 8), (2, 11), (3, 4), (3, 6), (4, 5)]  # Epochs, and the updates in each.

START = """
import contextlib
import itertools
import math
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

batch, accum = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
"""

LOADER = """
dataset = TensorDataset(inputs, targets)
sampler = DistributedSampler(dataset, seed=1)
loader = DataLoader(dataset, batch_size=batch, sampler=sampler)
"""

NO_LOADER = """
def batches_of(epoch):
    order = torch.randperm(examples, generator=torch.Generator().manual_seed(epoch))
    return [(inputs[rows], targets[rows]) for rows in order[rank::world].split(batch)]
"""

FULLY_SHARD = """
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
model = fully_shard(net, mesh=init_device_mesh("cpu", (world,)))
"""

DDP = "model = nn.parallel.DistributedDataParallel(net)"
WRAPPERS = {"DDP": DDP, "DDP with no_sync": DDP, "fully_shard": FULLY_SHARD, "fully_shard, synced once": FULLY_SHARD}
ALL_REDUCE = "for p in params:\n    dist.all_reduce(p.grad)\n    p.grad.div_(world)"

DIVIDE_AFTERWARDS = """
dist.all_reduce(counted)
for p in params:
    p.grad.mul_(world / counted.item())
counted.zero_()
"""

TERMS = {
    "a term on the weights": "loss = loss + 0.01 * sum(p.square().sum() for p in params)",
    "a term on the outputs": "loss = loss + 0.05 * {outputs}",
    "a term that ramps up": "loss = loss + 0.1 * min(1.0, step / 8) * {outputs}",
    "a term that starts late": "if step >= 6:\n    loss = loss + 0.1 * {outputs}",
}


@dataclass(frozen=True)
class Recipe:
    seed: int
    model: str
    optimizer: str
    sync: str
    shape: str  # How an update's micro-batches are gone through and weighed.
    clip: str | None
    schedule: str
    term: str | None
    change_by_hand: str | None
    clears_first: bool
    has_loader: bool
    short_window: bool
    epochs: int
    updates_per_epoch: int

    @property
    def updates(self) -> int:
        return self.epochs * self.updates_per_epoch

    def __str__(self) -> str:
        parts = [self.model, self.optimizer, self.sync, self.shape, self.clip, f"schedule: {self.schedule}"]
        parts += [self.term, self.change_by_hand, f"{self.epochs} x {self.updates_per_epoch} updates"]
        if self.short_window:
            parts.append("a short last window")
        if not self.has_loader:
            parts.append("no DataLoader")
        return "; ".join(part for part in parts if part)


def draw_recipe(rng: random.Random) -> Recipe:
    def sometimes(chance, options):
        return rng.choice(list(options)) if rng.random() < chance else None

    model = rng.choice(list(MODELS))
    optimizer = rng.choice(list(OPTIMIZERS))
    sync = rng.choices([*WRAPPERS, "all-reduce by hand"], weights=[3, 5, 1, 1, 4])[0]
    clip = sometimes(0.55, CLIPS)
    if optimizer == "averaging optimizer":
        sync, clip = "synced in the step", None  # Before its step there is no whole gradient to clip.

    shapes = ["counted beforehand", "counted afterwards"]
    if not MODELS[model].ragged:
        shapes += ["equal weights"] * 3 + ["weighed by size"]
    shape = rng.choice(shapes)

    schedules = ["constant", *RATE_SCHEDULES, *OPTIMIZERS[optimizer].settings]
    if optimizer == "no optimizer":
        schedules = ["constant", "shrinking rate"]

    terms = list(TERMS)
    if sync.startswith("fully_shard"):
        terms.remove("a term on the weights")  # `params` are shards there, which take no part in a forward.

    epochs, updates_per_epoch = rng.choice(LENGTHS)
    return Recipe(
        seed=rng.randrange(1000),
        model=model,
        optimizer=optimizer,
        sync=sync,
        shape=shape,
        clip=clip,
        schedule=rng.choice(schedules),
        term=sometimes(0.4, terms),
        change_by_hand=sometimes(0.45, CHANGES_BY_HAND),
        clears_first=rng.random() < 0.3,
        has_loader=rng.random() < 0.85,
        short_window=shape != "equal weights" and rng.random() < 0.5,
        epochs=epochs,
        updates_per_epoch=updates_per_epoch,
    )


def source_of(recipe: Recipe) -> str:
    examples = recipe.updates_per_epoch * UPDATE_SIZE
    if recipe.short_window:
        examples -= UPDATE_SIZE // 2
    epoch = _windows(recipe) if recipe.shape == "counted beforehand" else _micro_batches(recipe)
    return _lines(
        START,
        f"examples, epochs = {examples}, {recipe.epochs}",
        f"torch.manual_seed({recipe.seed})",
        MODELS[recipe.model].source,
        WRAPPERS.get(recipe.sync, "model = net"),
        LOADER if recipe.has_loader else NO_LOADER,
        "params = [p for p in model.parameters() if p.requires_grad]",
        "updates = epochs * math.ceil(examples / (batch * accum * world))",
        f"lr = {OPTIMIZERS[recipe.optimizer].lr}",
        OPTIMIZERS[recipe.optimizer].setup,
        SCHEDULES[recipe.schedule].setup,
        "counted = torch.zeros(())" if recipe.shape == "counted afterwards" else "",
        "step = seen = 0",
        _block(
            "for epoch in range(epochs):",
            "sampler.set_epoch(epoch)" if recipe.has_loader else "loader = batches_of(epoch)",
            epoch,
            SCHEDULES[recipe.schedule].after_epoch,
        ),
        "dist.destroy_process_group()",
    )


def _micro_batches(recipe: Recipe) -> str:
    """An epoch as one loop, in which some micro-batches end an update."""
    last = "(i + 1) % accum == 0"
    if recipe.short_window:
        last += " or i + 1 == len(loader)"
    if recipe.shape == "equal weights":
        counting, weighted = "", "loss / accum"
    elif recipe.shape == "weighed by size":
        counting = "total = min(batch * accum, examples // world - i // accum * accum * batch)"
        weighted = "loss * len(y) / total"
    else:
        counting, weighted = f"count = {MODELS[recipe.model].count}\ncounted += count", "loss * count"
    return _block(
        "for i, (x, y) in enumerate(loader):",
        f"last = {last}",
        _block("if i % accum == 0:", _clear(recipe)) if recipe.clears_first else "",
        counting,
        _forward_and_backward(recipe, weighted),
        _block("if last:", _update(recipe)),
    )


def _windows(recipe: Recipe) -> str:
    """An epoch as a loop over updates, each of which fetches and counts its micro-batches first."""
    count = MODELS[recipe.model].count
    return _lines(
        "batches = iter(loader)",
        _block(
            "while window := list(itertools.islice(batches, accum)):",
            f"total = torch.as_tensor(sum({count} for _, y in window))",
            "dist.all_reduce(total)",
            _clear(recipe) if recipe.clears_first else "",
            _block(
                "for i, (x, y) in enumerate(window):",
                "last = i + 1 == len(window)",
                _forward_and_backward(recipe, f"loss * {count} * world / total"),
            ),
            _update(recipe),
        ),
    )


def _forward_and_backward(recipe: Recipe, weighted: str) -> str:
    model = MODELS[recipe.model]
    outputs = "output[y != -100].square().mean()" if model.ragged else "output.square().mean()"
    passes = _lines(
        "output = model(x)",
        f"loss = {model.loss}",
        TERMS[recipe.term].format(outputs=outputs) if recipe.term else "",
        f"({weighted}).backward()",
    )
    if recipe.sync == "DDP with no_sync":
        passes = _block("with contextlib.nullcontext() if last else model.no_sync():", passes)
    if recipe.sync == "fully_shard, synced once":
        passes = _lines("model.set_requires_gradient_sync(last)", passes)
    return _lines(passes, "seen += 1")


def _update(recipe: Recipe) -> str:
    schedule = SCHEDULES[recipe.schedule]
    return _lines(
        ALL_REDUCE if recipe.sync == "all-reduce by hand" else "",
        DIVIDE_AFTERWARDS if recipe.shape == "counted afterwards" else "",
        CLIPS.get(recipe.clip, ""),
        schedule.before_step,
        OPTIMIZERS[recipe.optimizer].step,
        CHANGES_BY_HAND.get(recipe.change_by_hand, ""),
        schedule.after_step,
        "" if recipe.clears_first else _clear(recipe),
        "step += 1",
    )


def _clear(recipe: Recipe) -> str:
    return "model.zero_grad()" if recipe.optimizer == "no optimizer" else "optimizer.zero_grad()"


def _lines(*parts: str) -> str:
    return "\n".join(part.strip("\n") for part in parts if part)


def _block(head: str, *body: str) -> str:
    return head + "\n" + indent(_lines(*body), "    ")
