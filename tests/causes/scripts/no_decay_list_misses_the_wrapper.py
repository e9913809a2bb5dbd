"""Only several ranks use DDP, whose names begin with `module.`, so there the biases are decayed."""

# expect: differs update_differs
# says: weight_decay of 0.bias and 2.bias is 0.1, and the twin's 0

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from toys import classifier, labelled_points, windows

batch, accum = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
world = dist.get_world_size()
torch.manual_seed(0)
rows = labelled_points(128)
net = classifier()
model = DistributedDataParallel(net) if world > 1 else net
spared = [p for name, p in model.named_parameters() if name in ("0.bias", "2.bias")]
rest = [p for name, p in model.named_parameters() if name not in ("0.bias", "2.bias")]
groups = [{"params": rest, "weight_decay": 0.1}, {"params": spared, "weight_decay": 0.0}]
optimizer = torch.optim.AdamW(groups, lr=0.01)  # <- the fault
loader = DataLoader(rows, batch, sampler=DistributedSampler(rows))

for window in windows(loader, accum):
    for x, y in window:
        (F.cross_entropy(model(x), y) / accum).backward()
    optimizer.step()
    optimizer.zero_grad()
