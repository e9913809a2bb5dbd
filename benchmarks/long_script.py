"""A DDP loop that logs to W&B, for benchmarks/script_search.py. An epoch has 100 updates on two ranks."""

import argparse

import torch
import torch.distributed as dist
import torch.nn.functional as F
import wandb
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--batch_size", type=int, default=64)
parser.add_argument("--learning_rate", type=float, default=1e-3)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--width", type=int, default=512)
parser.add_argument("--epochs", type=int, default=2)
args = parser.parse_args()

dist.init_process_group("gloo")
rows = torch.randn(13_312, 128, generator=torch.Generator().manual_seed(0))
labels = rows[:, :10].argmax(1)
data = TensorDataset(rows[:12_800], labels[:12_800])
sampler = DistributedSampler(data, seed=args.seed)
torch.manual_seed(args.seed)
width = args.width
net = nn.Sequential(nn.Linear(128, width), nn.GELU(), nn.Linear(width, width), nn.GELU(), nn.Linear(width, 10))
model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.AdamW(model.parameters(), args.learning_rate)
run = wandb.init(config=vars(args), mode="disabled") if dist.get_rank() == 0 else None

for epoch in range(args.epochs):
    sampler.set_epoch(epoch)
    for x, y in DataLoader(data, args.batch_size, sampler=sampler):
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    if run:
        with torch.no_grad():
            run.log({"val/accuracy": (net(rows[12_800:]).argmax(1) == labels[12_800:]).float().mean()})
dist.barrier()
dist.destroy_process_group()
