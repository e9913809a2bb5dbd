"""Every fourth update has a small extra term, which is not divided by the micro-batches."""

# expect: differs unexplained
# says: they part in the loss
# has: first_step=4

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from toys import classifier, labelled_points, windows

batch, accum = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
torch.manual_seed(0)
rows = labelled_points(128)
net = classifier()
model = DistributedDataParallel(net)
optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
loader = DataLoader(rows, batch, sampler=DistributedSampler(rows))

for step, window in enumerate(windows(loader, accum), 1):
    for x, y in window:
        scores = model(x)
        extra = 0.003 * scores.square().mean() * (step % 4 == 0)
        (F.cross_entropy(scores, y) / accum + extra).backward()  # <- the fault
    optimizer.step()
    optimizer.zero_grad()
