"""One autocast block spans all updates, so every forward uses the first weights."""

# keys: amp=bf16
# expect: differs precision_loss
# says: Leave the autocast block

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from toys import classifier, labelled_points

batch, accum, bf16 = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3] == "bf16"
dist.init_process_group("gloo")
torch.manual_seed(0)
rows = labelled_points(64)
net = classifier()
model = DistributedDataParallel(net)
optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
sampler = DistributedSampler(rows)
loader = DataLoader(rows, batch, sampler=sampler)

with torch.autocast("cpu", torch.bfloat16, enabled=bf16):  # <- the fault
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for i, (x, y) in enumerate(loader, 1):
            loss = F.cross_entropy(model(x), y)
            (loss / accum).backward()
            if i % accum == 0:
                optimizer.step()
                optimizer.zero_grad()
