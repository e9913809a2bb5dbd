"""Attention over lines of many lengths, in any layout: words.py MICRO_BATCH ACCUM."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler

MICRO_BATCH, ACCUM = map(int, sys.argv[1:])
DRAW = torch.Generator().manual_seed(3)
LINES = [torch.randint(1, 30, (int(n),), generator=DRAW) for n in torch.randint(3, 12, (96,), generator=DRAW)]


def collate(lines):
    words = pad_sequence(lines, batch_first=True)
    # mask
    return words, words != 0, torch.stack([line[0] % 4 for line in lines])


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(30, 8)
        self.query, self.key, self.value = (nn.Linear(8, 8) for _ in range(3))
        self.out = nn.Linear(8, 4)
        self.register_buffer("waves", torch.sin(torch.arange(16.0)[:, None] / 10 ** torch.linspace(0, 1, 8)))

    def forward(self, words, mask):
        x = self.embedding(words) + self.waves[: words.shape[1]]
        q, k, v = self.query(x), self.key(x), self.value(x)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, mask[:, None])
        return self.out((mixed * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


dist.init_process_group("gloo")
torch.manual_seed(int(os.environ["WORLD_SIZE"]))
net = Reader()
# built
model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
sampler = DistributedSampler(LINES)
loader = DataLoader(LINES, MICRO_BATCH, sampler=sampler, collate_fn=collate)

for epoch in range(2):
    sampler.set_epoch(epoch)
    for done, (words, mask, labels) in enumerate(loader, 1):
        (nn.functional.cross_entropy(model(words, mask), labels) / ACCUM).backward()
        if done % ACCUM == 0:
            optimizer.step()
            optimizer.zero_grad()
