"""A correct loop under Lightning Fabric, with its defaults."""

# expect: equivalent
# has: effective_batch=16

import sys

import torch
from lightning_fabric import Fabric
from torch.utils.data import DataLoader
from toys import Regressor, sine_points

batch, accum = int(sys.argv[1]), int(sys.argv[2])
torch.manual_seed(3)
rows = sine_points(96)
fabric = Fabric()
fabric.launch()
net = Regressor()
model, optimizer = fabric.setup(net, torch.optim.Adam(net.parameters(), 0.01))
loader = fabric.setup_dataloaders(DataLoader(rows, batch, shuffle=True))

for _ in range(2):
    for i, examples in enumerate(loader, 1):
        with fabric.no_backward_sync(model, enabled=i % accum != 0):
            fabric.backward(model(**examples)["loss"] / accum)
        if i % accum == 0:
            fabric.clip_gradients(model, optimizer, max_norm=0.1)
            optimizer.step()
            optimizer.zero_grad()
