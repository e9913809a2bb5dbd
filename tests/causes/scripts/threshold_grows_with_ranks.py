"""The clip's threshold is multiplied by the world size."""

# keys: watch=accuracy
# expect: differs update_differs

import sys
from contextlib import nullcontext

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_
from torch.utils.data import DataLoader, DistributedSampler
from toys import Sentences, Tagger, pad, print_accuracy, windows

batch, accum = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
world = dist.get_world_size()
torch.manual_seed(0)
data = Sentences(64)
net = Tagger()
model = DistributedDataParallel(net)
optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
sampler = DistributedSampler(data, seed=1)
loader = DataLoader(data, batch, sampler=sampler, collate_fn=pad)

for epoch in range(2):
    sampler.set_epoch(epoch)
    for window in windows(loader, accum):
        tokens = sum((tags >= 0).sum() for _, tags in window)
        dist.all_reduce(tokens)
        for i, (words, tags) in enumerate(window, 1):
            with model.no_sync() if i < len(window) else nullcontext():
                loss = F.cross_entropy(model(words), tags.flatten(), reduction="sum")
                (loss * world / tokens).backward()
        clip_grad_norm_(net.parameters(), 0.05 * world)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    print_accuracy(net, data)
