"""Batches are drawn with randint, and a hand-written term depends on the whole batch."""

# expect: differs batch_dependent

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import default_collate
from toys import classifier, labelled_points

batch, accum = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
torch.manual_seed(0)
inputs, labels = default_collate(labelled_points(64))
net = classifier()
model = DistributedDataParallel(net)
optimizer = torch.optim.SGD(net.parameters(), 0.1)
torch.manual_seed(dist.get_rank())

for _ in range(8):
    for _ in range(accum):
        chosen = torch.randint(len(inputs), (batch,))
        logits = model(inputs[chosen])
        loss = F.cross_entropy(logits, labels[chosen]) + logits.softmax(1).mean(0).square().sum()
        (loss / accum).backward()
    optimizer.step()
    optimizer.zero_grad()
