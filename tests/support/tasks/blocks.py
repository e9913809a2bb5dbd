"""A model with blocks, in the ways that make FSDP hard."""

import os
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from sweepgrad import Task


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.layer, self.rare, self.never = nn.Linear(7, 7), nn.Linear(7, 7), nn.Linear(7, 7)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x, rare):
        x = x + self.dropout(self.layer(x).tanh())
        return x + self.rare(x) * rare[:, None] if rare.any() else x  # Some ranks get no gradient for it.


class Net(nn.Module):
    def __init__(self, kind, dropout):
        super().__init__()
        self.kind, self.embedding, self.blocks = kind, nn.Embedding(5, 7), nn.ModuleList(Block(dropout) for _ in "abc")
        self.head = nn.Sequential(nn.LayerNorm(7), nn.Linear(7, 5))
        self.head[1].weight = self.embedding.weight

    def forward(self, tokens):
        x, rare = self.embedding(tokens).mean(1), tokens[:, 0] == 0
        for number, block in enumerate(self.blocks):
            if self.kind != "routed":
                x = block(x, rare)
            elif (chosen := tokens[:, 1] == number).any():  # like experts: a rank may have nothing for one
                x = torch.where(chosen[:, None], block(x, rare & chosen), x)
        return self.head(x)


def task(kind="plain", dropout=0.0, dies_at=None):
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(5, (73, 4), generator=generator)
    labels = torch.where(torch.rand(73, generator=generator) < 0.4, -100, tokens[:, 2])
    examples = list(zip(tokens, labels, strict=True))

    def loss(model, batch):
        penalty = 0.01 * model.blocks[1].layer.weight.square().sum() if kind == "penalty" else 0
        return F.cross_entropy(model(batch[0]), batch[1]) + penalty

    def scheduler(optimizer, steps):
        def factor(done):
            if done == dies_at and os.environ.get("RANK") == "0" and not Path("died").exists():
                Path("died").touch()
                raise RuntimeError("an accident")
            return 1 - done / steps

        return torch.optim.lr_scheduler.LambdaLR(optimizer, factor)

    def thawing(model):
        """Freezes a block, until the second update is done."""
        optimizer = torch.optim.AdamW(model.parameters())
        model.blocks[0].requires_grad_(False)

        def thaw(*_):
            if optimizer.state[model.embedding.weight]["step"] == 2:
                model.blocks[0].requires_grad_(True)

        optimizer.register_step_post_hook(thaw)
        return optimizer

    return Task(
        model=lambda: Net(kind, dropout),
        train=examples[:50],
        eval=examples[50:],
        loss=loss,
        count=lambda batch: (batch[1] != -100).sum(),
        scheduler=scheduler,
        optimizer=thawing if kind == "thaws" else None,
    )
