"""The scaled loss is the one that is added up for the log."""

# keys: amp=fp16 watch=loss
# expect: differs metric_mismatch
# says: which is the loss scale

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from toys import classifier, labelled_points, windows

batch, accum = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
world = dist.get_world_size()
torch.manual_seed(0)
rows = labelled_points(128)
net = classifier()
model = DistributedDataParallel(net)
optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
half = sys.argv[3] == "fp16"
scaler = torch.amp.GradScaler("cpu", init_scale=256.0, enabled=half)
total = torch.zeros(())
loader = DataLoader(rows, batch, sampler=DistributedSampler(rows))

for window in windows(loader, accum):
    for x, y in window:
        with torch.autocast("cpu", torch.float16, enabled=half):
            loss = scaler.scale(F.cross_entropy(model(x), y) / accum)
        loss.backward()
        total += loss.detach() / world
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
dist.all_reduce(total)
print(f"loss: {total:.4f}")
