"""Rank 0 reads a stream, and Accelerate hands each rank its part of every batch."""

# expect: equivalent
# says: CPUs stood in
# has: effective_batch=16

import sys

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, IterableDataset
from toys import Regressor, sine_points


class Stream(IterableDataset):
    def __iter__(self):
        return iter(rows)


batch, accum = int(sys.argv[1]), int(sys.argv[2])
torch.manual_seed(3)
rows = sine_points(96)
accelerator = Accelerator(gradient_accumulation_steps=accum)
net = Regressor()
loader = DataLoader(Stream(), batch)
model, optimizer, loader = accelerator.prepare(net, torch.optim.SGD(net.parameters(), 0.1), loader)

for _ in range(2):
    for examples in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**examples)["loss"])
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
