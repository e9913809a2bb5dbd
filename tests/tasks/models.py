"""Tasks as users write them. Each `kind` of `task` has one trait that a checker could trip over."""

import dataclasses
import itertools
import os
import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from sweepgrad import Task


class Net(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.calls = kind, 0
        self.first, self.second, self.head = nn.Linear(6, 16), nn.Linear(16, 16), nn.Linear(16, 6)
        self.middle = {"dropout": nn.Dropout(0.4), "batch_norm": nn.BatchNorm1d(16)}.get(kind, nn.Identity())
        if kind == "spectral":
            self.second = nn.utils.parametrizations.spectral_norm(self.second, n_power_iterations=1)
        if kind in ("zero_head", "zero_head_with_spread"):
            nn.init.zeros_(self.head.weight)
        if kind == "scripted":
            self.second = torch.jit.script(self.second)
        if kind == "complex":
            self.turn = nn.Parameter(torch.randn(16, dtype=torch.cfloat))
        self.register_buffer("centre", torch.zeros(16))
        self.register_buffer("view", torch.arange(3.0).expand(2, 3))
        if kind == "lazy":
            self.first = nn.LazyLinear(16)
        if kind == "tied":
            self.third = nn.Linear(16, 16)
            self.third.weight = self.second.weight
        if kind == "unused":
            self.first.bias.requires_grad_(False)
            self.never, self.rarely = nn.Linear(2, 2), nn.Linear(16, 16)

    def forward(self, x):
        self.calls += 1
        if self.kind == "no_float64":
            x = x @ torch.eye(6)
        if self.kind == "small_memory" and len(x) > 7:
            raise torch.OutOfMemoryError("out of memory")
        if self.kind == "killed_by_memory" and len(x) > 7 and self.training:
            os.kill(os.getpid(), 9)
        h = self.middle(self.first(x)).tanh()
        if self.kind in ("checkpoint", "reentrant", "reentrant_shared"):
            for _ in range(2 if self.kind == "reentrant_shared" else 1):
                h = checkpoint(
                    lambda h: F.dropout(self.second(h), 0.2, self.training), h, use_reentrant=self.kind != "checkpoint"
                )
        else:
            h = self.second(h)
        if self.kind == "running_centre":
            h = h - self.centre.clone()
            self.centre += 0.5 * h.detach().mean(0) * self.training
        if self.kind == "complex":
            h = (h * self.turn).imag
        if self.kind == "tied":
            h = self.third(h.relu())
        if self.kind == "noise":
            h = h + 0.1 * torch.randn_like(h) * (random.random() < 2)
        if self.kind == "unused" and (chosen := x[:, 0] > 1.5).any():
            h = h + self.rarely(h) * chosen[:, None]
        return self.head(h)


def examples(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [(x, x.argmax()) for x in torch.randn(count, 6, generator=generator)]


class Augmented(list):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + 0.1 * torch.randn(6) * random.random(), y


CLASS_WEIGHTS = torch.tensor([1.0, 5.0, 0.2, 3.0, 1.0, 0.5])


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def weighted(model, batch):
    logits = model(batch[0])
    return F.cross_entropy(logits, batch[1], weight=CLASS_WEIGHTS.to(batch[0]))


def negatives(model, batch):
    return F.cross_entropy(model(batch[0]) @ batch[0].T, torch.arange(len(batch[0])))


def by_world_size(model, batch):
    """What no replay can see, because the replay shares the process."""
    return cross_entropy(model, batch) + (int(os.environ["WORLD_SIZE"]) - 1) * model.head.bias[0]


def masked(model, batch, over_the_masked):
    hidden = torch.rand(batch[0].shape) < 0.3
    errors = (model(batch[0] * ~hidden) - batch[0]).square() * hidden
    return errors.sum() / hidden.sum() if over_the_masked else errors.mean()


def gathered_negatives(model, batch):
    from torch.distributed.nn.functional import all_gather

    others = torch.cat(all_gather(model(batch[0])))
    return F.cross_entropy(batch[0] @ others.T, torch.arange(len(batch[0])) + len(batch[0]) * int(os.environ["RANK"]))


def masking(rows):
    x, y = torch.utils.data.default_collate(rows)
    return x * (torch.rand_like(x) > 0.2), y


def task(kind="plain", size=50):
    train, ignoring = examples(size), [(x, y if y < 2 else torch.tensor(-100)) for x, y in examples(size)]
    base = Task(
        model=lambda: Net(kind),
        train=train,
        loss=cross_entropy,
        eval=examples(23, seed=1),
        metrics=lambda model, batch: {"accuracy": (model(batch[0]).argmax(1) == batch[1]).float().mean()},
    )
    own, calls = torch.Generator(), itertools.count()
    rare = [(x, torch.tensor(-100) if i == 11 else y) for i, (x, y) in enumerate(examples(96))]
    changes = {
        "rarely_ignored_no_count": {"train": rare, "eval": None},
        "masked": {"loss": lambda model, batch: masked(model, batch, over_the_masked=False)},
        "mean_over_masked_no_count": {"loss": lambda model, batch: masked(model, batch, over_the_masked=True)},
        "root": {"loss": lambda model, batch: cross_entropy(model, batch).sqrt()},
        "zero_head_with_spread": {
            "loss": lambda model, batch: cross_entropy(model, batch) + model(batch[0]).var(0).sum()
        },
        "own_generator": {
            "loss": lambda model, batch: cross_entropy(
                model, (batch[0] + torch.randn(batch[0].shape, generator=own), batch[1])
            )
        },
        "closure_counter": {"loss": lambda model, batch: cross_entropy(model, batch) * (1 + next(calls))},
        "gathered_negatives": {"loss": gathered_negatives},
        "class_weights": {"loss": weighted, "count": lambda batch: CLASS_WEIGHTS[batch[1]].sum()},
        "class_weights_no_count": {"loss": weighted},
        "ignored": {"train": ignoring, "count": lambda batch: (batch[1] >= 0).sum(), "eval": None},
        "ignored_no_count": {"train": [(x, y if y < 5 else torch.tensor(-100)) for x, y in train], "eval": None},
        "dict": {
            "train": [{"x": x, "labels": y} for x, y in train],
            "loss": lambda model, batch: F.cross_entropy(model(batch["x"].mul_(2)), batch.pop("labels")),
            "eval": None,
        },
        "augmented": {"train": Augmented(train)},
        "masking": {"collate": masking},
        "negatives": {"loss": negatives},
        "summed": {"loss": lambda model, batch: cross_entropy(model, batch) * len(batch[0])},
        "penalty": {"loss": lambda model, batch: cross_entropy(model, batch) + 0.01 * model.head.weight.square().sum()},
        "fused": {"optimizer": lambda model: torch.optim.AdamW(model.parameters(), 0.01, fused=True)},
        "head_only": {"optimizer": lambda model: torch.optim.SGD(model.head.parameters(), 0.1, momentum=0.9)},
        "by_world_size": {"loss": by_world_size},
        "not_a_number": {"loss": lambda model, batch: cross_entropy(model, batch) * float("nan")},
        "unseeded_data": {"train": examples(size, seed=os.getpid())} if kind == "unseeded_data" else {},
        "vector_loss": {"loss": lambda model, batch: model(batch[0]).sum(1)},
        "empty": {"train": []},
        "typo": {"loss": lambda model, batch: model.encoder(batch)},
    }
    return dataclasses.replace(base, **changes.get(kind, {}))
