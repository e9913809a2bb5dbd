"""A loop that saves all that it has after every fifth update, in its second epoch first, and resumes exactly.

tests/support/resume_cases.py makes other scripts of it.
"""

import argparse
import copy
import itertools
import os
import random

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

parser = argparse.ArgumentParser()
parser.add_argument("batch", type=int)
parser.add_argument("accum", type=int)
parser.add_argument("--save-every", type=int, default=5)
parser.add_argument("--resume", default="out/last.pt")
args = parser.parse_args()
dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
ROWS = torch.randn(64, 6, generator=torch.Generator().manual_seed(1))


class Points(Dataset):
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        x = ROWS[index]
        return x, ROWS[index, :3].argmax()


torch.manual_seed(0)
net = nn.Sequential(nn.Linear(6, 24), nn.Tanh(), nn.Dropout(0.1), nn.Linear(24, 3))
average = copy.deepcopy(net).requires_grad_(False)
optimizer = torch.optim.AdamW([{"params": net[0].parameters(), "lr": 0.02}, {"params": net[-1].parameters()}], 0.01)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda update: 1 - update / 20)
scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2)
data = Points()
sampler = DistributedSampler(data)
loader = DataLoader(data, args.batch, sampler=sampler, generator=torch.Generator())
torch.manual_seed(1 + rank), np.random.seed(rank), random.seed(rank)
done = 0


def save(path):
    generators = [None] * ranks
    dist.all_gather_object(generators, (torch.get_rng_state(), np.random.get_state(), random.getstate()))
    parts = {"net": net, "average": average, "optimizer": optimizer, "schedule": schedule, "scaler": scaler}
    state = {name: part.state_dict() for name, part in parts.items()} | {"done": done, "generators": generators}
    if rank == 0:
        os.makedirs("out", exist_ok=True)
        torch.save(state, path)


if os.path.exists(args.resume):
    saved = torch.load(args.resume, weights_only=False)
    net.load_state_dict(saved["net"])
    average.load_state_dict(saved["average"])
    optimizer.load_state_dict(saved["optimizer"])
    schedule.load_state_dict(saved["schedule"])
    scaler.load_state_dict(saved["scaler"])
    torch.set_rng_state(saved["generators"][rank][0])
    np.random.set_state(saved["generators"][rank][1])
    random.setstate(saved["generators"][rank][2])
    done = saved["done"]
model = nn.parallel.DistributedDataParallel(net)
first_epoch, skipped = divmod(done, len(loader) // args.accum)

for epoch in range(first_epoch, 3):
    sampler.set_epoch(epoch)
    batches = itertools.islice(loader, skipped * args.accum if epoch == first_epoch else 0, None)
    for number, (x, y) in enumerate(batches, 1):
        loss = F.cross_entropy(model(x), y)
        scaler.scale(loss / args.accum).backward()
        if number % args.accum:
            continue
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        schedule.step()
        for kept, now in zip(average.parameters(), net.parameters(), strict=True):
            kept.lerp_(now.detach(), 0.1)
        done += 1
        if done % args.save_every == 0:
            save("out/last.pt")
dist.destroy_process_group()
