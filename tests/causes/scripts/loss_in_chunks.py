"""The head and the loss run on one detached chunk of the hidden states at a time, each with its own backward."""

# expect: equivalent
# has: effective_batch=16

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

batch, accum = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
torch.manual_seed(0)
body, head = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 8), nn.Tanh()), nn.Linear(8, 20)
weights = [*body.parameters(), *head.parameters()]
optimizer = torch.optim.AdamW(weights, lr=0.01)
draws = torch.Generator().manual_seed(dist.get_rank())

for _ in range(6):
    for _ in range(accum):
        words, tags = torch.randint(20, (2, batch), generator=draws)
        hidden = body(words)
        parts = [part.detach().requires_grad_() for part in hidden.chunk(2)]
        for part, wanted in zip(parts, tags.chunk(2), strict=True):
            (F.cross_entropy(head(part), wanted, reduction="sum") / (batch * accum)).backward()
        hidden.backward(torch.cat([part.grad for part in parts]))
    for weight in weights:
        dist.all_reduce(weight.grad)
        weight.grad /= dist.get_world_size()
    optimizer.step()
    optimizer.zero_grad()
