"""Only the main process steps."""

# expect: differs ranks_not_synced

import sys

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader
from toys import Regressor, sine_points

batch, accum = int(sys.argv[1]), int(sys.argv[2])
torch.manual_seed(3)
rows = sine_points(96)
accelerator = Accelerator(gradient_accumulation_steps=accum)
net = Regressor()
loader = DataLoader(rows, batch, shuffle=True)
model, optimizer, loader = accelerator.prepare(net, torch.optim.SGD(net.parameters(), 0.1), loader)

for _ in range(2):
    for examples in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**examples)["loss"])
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.1)
            if accelerator.is_main_process:
                optimizer.step()
            optimizer.zero_grad()
