"""The loader gives a rank's whole update, which the script splits."""

# expect: equivalent

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from toys import classifier, labelled_points

batch, accum = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("nccl")
torch.cuda.set_device(dist.get_rank())
torch.manual_seed(0)
data = labelled_points(64)
model = DistributedDataParallel(classifier().cuda())
optimizer = torch.optim.AdamW(model.parameters(), 0.01)

for xs, ys in DataLoader(data, batch * accum, sampler=DistributedSampler(data)):
    for x, y in zip(xs.split(batch), ys.split(batch), strict=True):
        (F.cross_entropy(model(x.cuda()), y.cuda()) / accum).backward()
    optimizer.step()
    optimizer.zero_grad()
