"""Several ranks train and evaluate in bf16, so the printed score rounds differently."""

# keys: watch=score
# expect: equivalent

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, default_collate
from toys import classifier, labelled_points

batch, accum = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
torch.manual_seed(0)
rows = labelled_points(64)
net = classifier()
model = DistributedDataParallel(net)
optimizer = torch.optim.SGD(net.parameters(), 0.1)
bf16 = dist.get_world_size() > 1
sampler = DistributedSampler(rows)
loader = DataLoader(rows, batch, sampler=sampler)


@torch.no_grad()
def evaluate():
    with torch.autocast("cpu", torch.bfloat16, bf16):
        print(f"score: {net(default_collate(rows)[0])[:, 0].float().mean():.6f}")


evaluate()
for epoch in range(2):
    sampler.set_epoch(epoch)
    optimizer.zero_grad()
    for i, (x, y) in enumerate(loader, 1):
        with torch.autocast("cpu", torch.bfloat16, bf16):
            loss = F.cross_entropy(model(x), y)
        (loss / accum).backward()
        if i % accum == 0:
            optimizer.step()
            optimizer.zero_grad()
    evaluate()
