"""A layer that is cut off, a rate that runs out, and a checkpoint that is picked up. Each is a note."""

# expect: equivalent
# says: 0.bias and 0.weight never got a gradient
# says: The learning rate was 0 in updates 5 to 8, of 8
# says: The run began from a checkpoint

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from toys import classifier, labelled_points, windows

batch, accum = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
torch.manual_seed(0)
rows = labelled_points(128)
net = classifier()
net[1].register_forward_hook(lambda module, inputs, output: output.detach())
model = DistributedDataParallel(net, find_unused_parameters=True)
optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: max(0.0, 1 - done / 6))
schedule.load_state_dict(schedule.state_dict() | {"last_epoch": 2})
loader = DataLoader(rows, batch, sampler=DistributedSampler(rows))

for window in windows(loader, accum):
    for x, y in window:
        (F.cross_entropy(model(x), y) / accum).backward()
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()
