"""Two GPUs print half the accuracy: one rank's hits are divided by everyone's examples.

sweepgrad audit --world-size 2 --watch accuracy accuracy_never_gathered.py {micro_batch}
"""

import sys

import torch
from accelerate import Accelerator
from toy import data, network

accelerator = Accelerator(cpu=True)
model = network()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
model, optimizer, loader = accelerator.prepare(model, optimizer, torch.utils.data.DataLoader(data, int(sys.argv[1])))

for epoch in range(2):
    hits = 0
    for x, y in loader:
        logits = model(x)
        accelerator.backward(torch.nn.functional.cross_entropy(logits, y))
        optimizer.step()
        optimizer.zero_grad()
        right = logits.argmax(1) == y  # fix: right = accelerator.gather_for_metrics(logits.argmax(1) == y)
        hits += int(right.sum())
    accelerator.print(f"epoch {epoch}, accuracy: {hits / len(data):.4f}")
