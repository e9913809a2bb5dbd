"""fp16, no_sync and a GradScaler are all in their places, but the micro-batches' losses are summed.

sweepgrad audit --world-size 2 --accum-steps 4 --amp fp16 fp16_undivided_loss.py {micro_batch} {accum_steps} {amp}
"""

import contextlib
import sys

import torch
from toy import distributed

batch, accum_steps, half = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3] == "fp16"
model, loader = distributed(batch)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
scaler = torch.amp.GradScaler("cpu", enabled=half)

for i, (x, y) in enumerate(loader, 1):
    with model.no_sync() if i % accum_steps else contextlib.nullcontext():
        with torch.autocast("cpu", torch.float16, enabled=half):
            loss = torch.nn.functional.cross_entropy(model(x), y)
        scaler.scale(loss).backward()  # fix: scaler.scale(loss / accum_steps).backward()
    if i % accum_steps == 0:
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
