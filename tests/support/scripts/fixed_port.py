"""Listens on the port in its first argument. The first cell that accumulates keeps it until another has wanted it."""

import os
import socket
import sys
import time
import urllib.request

import torch

port, micro_batch, accum_steps = map(int, sys.argv[1:])
try:
    server = socket.create_server(("127.0.0.1", port))
except OSError:
    urllib.request.urlopen(os.environ["BELL"])  # The test then makes the file.
    raise
while accum_steps > 1 and not os.path.exists("wanted"):
    time.sleep(0.05)

torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for index, rows in enumerate(torch.utils.data.DataLoader(torch.randn(36, 4), micro_batch), 1):
    (model(rows).square().mean() / accum_steps).backward()
    if index % accum_steps == 0:
        optimizer.step()
        optimizer.zero_grad()
