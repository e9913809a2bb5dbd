"""The gradient is clipped after every micro-batch, with a threshold that grows to make up for it. It does not.

sweepgrad audit --world-size 2 --accum-steps 4 growing_clip.py {micro_batch} {accum_steps}
"""

import sys

import torch
from toy import distributed

batch, accum_steps = map(int, sys.argv[1:])
model, loader = distributed(batch)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for i, (x, y) in enumerate(loader):
    (torch.nn.functional.cross_entropy(model(x), y) / accum_steps).backward()
    done = i % accum_steps + 1
    if done > 0:  # fix: if done == accum_steps:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1 * done / accum_steps)
    if done == accum_steps:
        optimizer.step()
        optimizer.zero_grad()
