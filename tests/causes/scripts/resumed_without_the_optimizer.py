"""It saves the optimizer's state, and never loads it."""

# keys: resume_with=--resume
# expect: differs resume_differs
# says: the optimizer's state is empty

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.data import DataLoader, DistributedSampler
from toys import classifier, labelled_points, windows

batch, accum = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
torch.manual_seed(3)
data, net = labelled_points(48), classifier()
optimizer = torch.optim.Adam(net.parameters(), 0.01)
first = 0
if "--resume" in sys.argv:
    saved = torch.load("last.pt")  # <- the fault
    net.load_state_dict(saved["net"])
    first = saved["epoch"] + 1
model = torch.nn.parallel.DistributedDataParallel(net)
loader = DataLoader(data, batch, sampler=DistributedSampler(data))

for epoch in range(first, 3):
    loader.sampler.set_epoch(epoch)
    for window in windows(loader, accum):
        for x, y in window:
            (F.cross_entropy(model(x), y) / accum).backward()
        optimizer.step()
        optimizer.zero_grad()
    if dist.get_rank() == 0:
        torch.save({"net": net.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}, "last.pt")
