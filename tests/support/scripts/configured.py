"""A correct loop. Its batch size lies in a config file, and its accumulation flag counts all ranks."""

import argparse
import json
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("config")
parser.add_argument("--grad_accum", type=int, default=1)
parser.add_argument("--out")
parser.add_argument("--api_key")
args = parser.parse_args()
assert (args.out, args.api_key, os.environ["GREETING"]) == ("ckpt-{epoch}.pt", "k3y" * 5, "a b")
with open(args.config) as file:
    config = json.load(file)

dist.init_process_group("gloo")
accum = args.grad_accum // dist.get_world_size()
rows = torch.randn(128, 8, generator=torch.Generator().manual_seed(0))
data = TensorDataset(rows, rows[:, :4].argmax(1))
model = nn.parallel.DistributedDataParallel(nn.Linear(8, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for n, (x, y) in enumerate(DataLoader(data, config["batch_size"], sampler=DistributedSampler(data)), 1):
    (nn.functional.cross_entropy(model(x), y) / accum).backward()
    if n % accum == 0:
        optimizer.step()
        optimizer.zero_grad()
