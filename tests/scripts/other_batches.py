"""Scripts whose examples are hard to follow from the loader to the loss. The first argument chooses one."""

import contextlib
import sys
from types import SimpleNamespace

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, default_collate

has, batch, accum = sys.argv[1].split("+").__contains__, int(sys.argv[2]), int(sys.argv[3])
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
inputs = torch.randn(74 if has("drop_last") else 64, 5)
labels = inputs[:, :3].argmax(1)
rows = list(zip(inputs, labels, strict=True))


class Stream(IterableDataset):
    def __iter__(self):
        return iter(rows[rank::world])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(5, 24), nn.Tanh(), nn.Linear(24, 3))

    def forward(self, x, y=None):
        if has("backward_inside"):
            return (F.cross_entropy(self.layers(x), y) / accum).backward()
        if has("time_first"):
            return self.layers(y * x[:, None])
        return self.layers(x.store["x"] if has("objects") else x[0] if has("joined") else x)


net = Net()
model = net if has("backward_inside") else nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(net.parameters(), 0.1)
torch.manual_seed(rank)
np.random.seed(rank)


def collate(examples):
    x, y = default_collate(examples)
    return SimpleNamespace(store={"x": x, "y": y}) if has("objects") else (x[None] if has("joined") else x, y)


sampler = DistributedSampler(rows, *((1, 0) if has("unsharded") else ()))
loader = DataLoader(rows, batch, sampler=sampler, collate_fn=collate, drop_last=has("drop_last"))
if has("joined"):
    loader = DataLoader(Stream(), batch, collate_fn=collate)
if has("join"):
    loader = DataLoader(rows[: 16 + 32 * rank], batch)


def loss_of(piece):
    if has("objects"):
        return F.cross_entropy(model(piece), piece.store["y"])
    x, y = piece
    if has("randint"):
        chosen = torch.randint(len(rows), (batch,))
        x, y = inputs[chosen], labels[chosen]
    if has("mixup"):
        share = np.random.beta(1, 1)
        logits = model(share * x + (1 - share) * x.flip(0))
        return share * F.cross_entropy(logits, y) + (1 - share) * F.cross_entropy(logits, y.flip(0))
    if has("time_first"):
        return (model(torch.rand(len(x)), x) - x[:, :3]).square().mean()
    logits = model((x - x.mean(0)) / x.std(0) if has("standardised") else x)
    loss = F.cross_entropy(logits, y)
    if has("penalty"):
        loss = loss + 1e-3 * sum(p.square().sum() for p in net.parameters())
    return loss + logits.softmax(1).mean(0).square().sum() if has("balanced") else loss


def evaluate():
    chosen = torch.randint(len(rows), (batch,)) if has("random_evaluation") else slice(None)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, has("bf16") and world > 1):
        print(f"score: {net.layers(inputs[chosen])[:, 0].float().mean():.6f}")


evaluate()
for epoch in range(2):
    sampler.set_epoch(epoch)
    optimizer.zero_grad()
    with model.join() if has("join") else contextlib.nullcontext():
        for number, piece in enumerate(loader, 1):
            if has("backward_inside"):
                model(*piece)
            else:
                with torch.autocast("cpu", torch.bfloat16, has("bf16") and world > 1):
                    loss = loss_of(piece) / (1 if has("undivided") else accum)
                loss.backward()
            if number % accum == 0:
                for p in net.parameters() if model is net else ():
                    dist.all_reduce(p.grad.div_(world))
                optimizer.step()
                optimizer.zero_grad()
    evaluate()
