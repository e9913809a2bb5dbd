"""nn.DataParallel is one process, however many are started."""

# keys: micro_batch=8
# expect: equivalent
# says: audited as the one process

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.utils.data import DataLoader, DistributedSampler
from toys import Sentences, Tagger, pad, print_accuracy, windows

batch, accum = int(sys.argv[1]), int(sys.argv[2])
torch.manual_seed(0)
data = Sentences(64)
net = Tagger()
model = nn.DataParallel(net)
optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
sampler = DistributedSampler(data, num_replicas=1, rank=0, seed=1)
loader = DataLoader(data, batch, sampler=sampler, collate_fn=pad)

for epoch in range(2):
    sampler.set_epoch(epoch)
    for window in windows(loader, accum):
        tokens = sum((tags >= 0).sum() for _, tags in window)
        for words, tags in window:
            loss = F.cross_entropy(model(words), tags.flatten(), reduction="sum")
            (loss / tokens).backward()
        clip_grad_norm_(net.parameters(), 0.05)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    print_accuracy(net, data)
