"""After the step, a buffer is moved by counts that are never summed over the ranks."""

# expect: differs state_differs
# says: balance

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
net.register_buffer("balance", torch.zeros(3))
model = DistributedDataParallel(net)
optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
loader = DataLoader(rows, batch, sampler=DistributedSampler(rows))

for window in windows(loader, accum):
    for x, y in window:
        (F.cross_entropy(model(x) + net.balance, y) / accum).backward()
    optimizer.step()
    optimizer.zero_grad()
    labels = torch.cat([y for _, y in window])
    net.balance -= 0.1 * labels.bincount(minlength=3) / len(labels)  # <- the fault
