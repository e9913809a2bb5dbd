"""Random windows of one text, with no DataLoader: windows.py MICRO_BATCH ACCUM."""

import sys

import torch
from torch import nn

MICRO_BATCH, ACCUM = map(int, sys.argv[1:])
TEXT = torch.randint(40, (300,), generator=torch.Generator().manual_seed(1))


def get_batch():
    starts = torch.randint(len(TEXT) - 9, (MICRO_BATCH,))
    return torch.stack([TEXT[i : i + 8] for i in starts]), torch.stack([TEXT[i + 1 : i + 9] for i in starts])


torch.manual_seed(ACCUM)
model = nn.Sequential(nn.Embedding(40, 12), nn.Linear(12, 12), nn.GELU(), nn.Linear(12, 40))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

for _ in range(20):
    for _ in range(ACCUM):
        x, y = get_batch()
        (nn.functional.cross_entropy(model(x).view(-1, 40), y.view(-1)) / ACCUM).backward()
    optimizer.step()
    optimizer.zero_grad()
