"""DDP, gradient accumulation, AMP and clipping in plain PyTorch. Each update is the one that one process would make.

torchrun --nproc_per_node 2 accumulate_and_clip.py --micro-batch 8 --accum-steps 4 --amp fp16

To check it, or your changes to it, put `sweepgrad audit` in front.
"""

import argparse
import contextlib
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--micro-batch", type=int, default=8)
parser.add_argument("--accum-steps", type=int, default=4)
parser.add_argument("--amp", choices=["fp32", "bf16", "fp16"], default="fp32")
args = parser.parse_args()

device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

torch.manual_seed(0)
points = torch.randn(480, 2)
data = TensorDataset(points, (points[:, 0] > 0).long() + 2 * (points[:, 1] > 0).long())  # which quadrant?
sampler = DistributedSampler(data, drop_last=True)  # Otherwise it repeats examples to make the ranks even.
loader = DataLoader(data, args.micro_batch, sampler=sampler)
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 4)).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
scaler = torch.amp.GradScaler(device.type, enabled=args.amp == "fp16")
dtype = torch.float16 if args.amp == "fp16" else torch.bfloat16
window = args.micro_batch * args.accum_steps  # this rank's examples in a full update

for epoch in range(2):
    sampler.set_epoch(epoch)
    for i, (x, y) in enumerate(loader):
        examples = min(window, len(sampler) - i // args.accum_steps * window)  # An epoch's last update may be short.
        last = (i + 1) % args.accum_steps == 0 or i + 1 == len(loader)
        with contextlib.nullcontext() if last else model.no_sync():  # It must cover the forward too.
            with torch.autocast(device.type, dtype, enabled=args.amp != "fp32"):
                loss = nn.functional.cross_entropy(model(x.to(device)), y.to(device))
            scaler.scale(loss * len(y) / examples).backward()  # Its share of the update. DDP averages over ranks.
        if last:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)  # once, on the whole, synced and unscaled gradient
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()  # only after the step
    if dist.get_rank() == 0:
        print(f"epoch {epoch}, last micro-batch's training loss {loss.item():.3f}")

del model  # DDP's threads must end before their group does.
dist.destroy_process_group()
