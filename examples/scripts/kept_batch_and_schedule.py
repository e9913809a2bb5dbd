"""More GPUs give a worse model: each keeps the whole batch, and the schedule runs out early.

sweepgrad audit --world-size 2 kept_batch_and_schedule.py {effective_batch}
"""

import sys

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from toy import data, network

batch = int(sys.argv[1])
split = False  # fix: split = True
accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(split_batches=split))
model = network()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
model, optimizer, loader = accelerator.prepare(model, optimizer, torch.utils.data.DataLoader(data, batch))
schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=2 * len(loader))
schedule = accelerator.prepare(schedule)

for _ in range(2):
    for x, y in loader:
        accelerator.backward(torch.nn.functional.cross_entropy(model(x), y))
        optimizer.step()
        schedule.step()  # A prepared schedule takes one step for each process, unless batches are split.
        optimizer.zero_grad()
