"""A port of with_trainer.py that has lost what the Trainer did without being asked.

sweepgrad audit --against 'python with_trainer.py' accelerate launch --num_processes 2 with_accelerate.py
"""

import task
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

accelerator = Accelerator()
model = task.model()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, weight_decay=0.0)
loader = DataLoader(task.rows(), batch_size=8, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

for _ in range(2):
    for batch in loader:
        accelerator.backward(model(**batch).loss)
        optimizer.step()
        optimizer.zero_grad()
