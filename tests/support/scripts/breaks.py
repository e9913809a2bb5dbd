"""A script that goes wrong on its last rank, in the way that its argument names."""

import os
import sys
import time

import torch

way, last_rank = sys.argv[1], int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters())
print("starting in", os.getcwd())
if way == "crash" and last_rank:
    raise KeyError("a mistake of the script's own")
if way == "exit" and last_rank:
    sys.exit(7)
if way == "hang" and last_rank:
    time.sleep(3600)
model(torch.randn(8, 4)).sum().backward()
if way != "never_step":
    optimizer.step()
if way == "wandb":
    import wandb

    print("wandb is disabled:", wandb.init(project="mine").disabled)
