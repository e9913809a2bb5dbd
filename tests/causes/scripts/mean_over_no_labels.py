"""In one update a micro-batch has nothing to count, and its mean is 0 / 0."""

# expect: differs mean_of_means unexplained
# says: the gradient is not finite, and the twin's is
# has: first_step=1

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
    for x, y in window:
        losses = -model(x).log_softmax(1).gather(1, y[:, None])[:, 0]
        counted = (y == 0).float()
        ((losses * counted).sum() / counted.sum() / accum).backward()
    optimizer.step()
    optimizer.zero_grad()
