"""The same training and the same accuracy on one GPU or on four, in plain PyTorch.

torchrun --nproc_per_node 4 same_on_any_gpus.py --batch 64

To check it, or your changes to it, put `sweepgrad audit --watch accuracy` in front.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=64, help="examples in an update, over all ranks")
args = parser.parse_args()

device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
if args.batch % ranks:
    parser.error(f"--batch {args.batch} cannot be shared evenly by {ranks} ranks")

torch.manual_seed(0)
points = torch.randn(587, 2)
data = TensorDataset(points, (points[:, 0] > 0).long() + 2 * (points[:, 1] > 0).long())  # which quadrant?
train = Subset(data, range(384))
sampler = DistributedSampler(train, drop_last=True)
loader = DataLoader(train, args.batch // ranks, sampler=sampler)  # The ranks share the batch, so it does not grow.
# Each held-out example goes to one rank. A DistributedSampler would count some twice.
held_out = DataLoader(Subset(data, range(384 + rank, len(data), ranks)), 64)
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 4)).to(device))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
epochs = 2
schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=epochs * len(loader))

for epoch in range(epochs):
    sampler.set_epoch(epoch)
    model.train()
    for x, y in loader:
        nn.functional.cross_entropy(model(x.to(device)), y.to(device)).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()  # once per update, however many ranks there are

    model.eval()
    totals = torch.zeros(2, device=device)  # hits and examples
    with torch.no_grad():
        for x, y in held_out:  # Ranks may have unequal numbers of batches, so this goes past the DDP wrapper.
            totals[0] += (model.module(x.to(device)).argmax(1) == y.to(device)).sum()
            totals[1] += len(y)
    dist.all_reduce(totals)  # Add up both over all ranks, and only then divide.
    if rank == 0:
        print(f"epoch {epoch}, accuracy: {totals[0] / totals[1]:.4f}")

del model  # DDP's threads must end before their group does.
dist.destroy_process_group()
