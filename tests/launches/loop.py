"""A correct loop for GPUs, which takes its rank from whichever launcher --ranks-from names."""

import argparse
import json
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=8)
parser.add_argument("--accum", type=int, default=1)
parser.add_argument("--config")
parser.add_argument("--data")
parser.add_argument("--local_rank", type=int)
parser.add_argument("--ranks-from", default="RANK,WORLD_SIZE")
if config := parser.parse_args().config:
    parser.set_defaults(**json.loads(Path(config).read_text()))
args = parser.parse_args()

rank, world = (int(os.environ[name]) for name in args.ranks_from.split(","))
dist.init_process_group("nccl", rank=rank, world_size=world)
torch.cuda.set_device(rank)
torch.manual_seed(0)
rows = torch.load(args.data) if args.data else torch.randn(128, 6)
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 1)).cuda())
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for done, x in enumerate(DataLoader(rows, args.batch, sampler=DistributedSampler(rows)), 1):
    (nn.functional.mse_loss(model(x.cuda()), x[:, :1].sin().cuda()) / args.accum).backward()
    if done % args.accum == 0:
        optimizer.step()
        optimizer.zero_grad()
