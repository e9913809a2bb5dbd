"""The loss scale starts too high, so the first steps are skipped."""

# keys: amp=fp16
# expect: equivalent
# says: The schedule moved on over
# says: steps were skipped for an overflow

import sys
from contextlib import nullcontext

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_
from torch.utils.data import DataLoader, DistributedSampler
from toys import Sentences, Tagger, pad, windows

batch, accum, fp16 = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3] == "fp16"
dist.init_process_group("gloo")
world = dist.get_world_size()
torch.manual_seed(0)
data = Sentences(64)
net = Tagger()
model = DistributedDataParallel(net)
optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22, enabled=fp16)
sampler = DistributedSampler(data, seed=1)
loader = DataLoader(data, batch, sampler=sampler, collate_fn=pad)

for epoch in range(4):
    sampler.set_epoch(epoch)
    for window in windows(loader, accum):
        tokens = sum((tags >= 0).sum() for _, tags in window)
        dist.all_reduce(tokens)
        for i, (words, tags) in enumerate(window, 1):
            with model.no_sync() if i < len(window) else nullcontext():
                with torch.autocast("cpu", torch.float16, enabled=fp16):
                    loss = F.cross_entropy(model(words), tags.flatten(), reduction="sum")
                scaler.scale(loss * world / tokens).backward()
        scaler.unscale_(optimizer)
        clip_grad_norm_(net.parameters(), 0.05)
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        optimizer.zero_grad()
