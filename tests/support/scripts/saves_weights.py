"""DDP, accumulation, fp16, dropout and a clip. The final weights go to the file that WEIGHTS names."""

import os

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
rows = TensorDataset(torch.randn(64, 8), torch.randint(3, (64,)))
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(8, 32), nn.Dropout(0.3), nn.Linear(32, 3)))
optimizer, scaler = torch.optim.AdamW(model.parameters(), 0.01), torch.amp.GradScaler("cpu", init_scale=1024)
for i, (x, y) in enumerate(DataLoader(rows, 4, sampler=DistributedSampler(rows)), 1):
    with torch.autocast("cpu", torch.float16):
        loss = nn.functional.cross_entropy(model(x), y)
    scaler.scale(loss / 2).backward()
    if i % 2 == 0:
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
if torch.distributed.get_rank() == 0:
    torch.save(model.state_dict(), os.environ["WEIGHTS"])
