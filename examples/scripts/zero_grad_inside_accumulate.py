"""Accumulation seems to do nothing: only each update's last micro-batch counts.

sweepgrad audit --world-size 2 --accum-steps 4 zero_grad_inside_accumulate.py {micro_batch} {accum_steps}
"""

import sys

import torch
from accelerate import Accelerator
from toy import data, network

batch, accum_steps = map(int, sys.argv[1:])
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=accum_steps)
model = network()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
model, optimizer, loader = accelerator.prepare(model, optimizer, torch.utils.data.DataLoader(data, batch))

for _ in range(2):
    for x, y in loader:
        with accelerator.accumulate(model):
            accelerator.backward(torch.nn.functional.cross_entropy(model(x), y))
            optimizer.step()
            model.zero_grad()  # fix: optimizer.zero_grad()
