"""Each rank centres the weights of its losses by its own examples' mean."""

# expect: differs batch_dependent
# says: each rank's share is computed as in one process

import sys

import torch
import torch.distributed as dist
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

for window in windows(loader, accum):
    baseline = torch.cat([x[:, 0] for x, _ in window]).mean()
    for x, y in window:
        chosen = model(x).log_softmax(1).gather(1, y[:, None])[:, 0]
        ((chosen * (baseline - x[:, 0])).mean() / accum).backward()
    optimizer.step()
    optimizer.zero_grad()
