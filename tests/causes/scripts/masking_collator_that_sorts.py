"""The collator masks words at random, and puts the longest sentence first."""

# expect: equivalent

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from toys import Sentences, Tagger, pad


class Masking:
    def __init__(self):
        self.generator = torch.Generator().manual_seed(3)

    def __call__(self, examples):
        words, tags = pad(sorted(examples, key=lambda example: -len(example[0])))
        hidden = (torch.rand(words.shape, generator=self.generator) < 0.3) & (words > 0)
        return words.masked_fill(hidden, 1), tags[:, 0]


class Pooled(Tagger):
    def forward(self, words):
        scores = super().forward(words).view(*words.shape, 3)
        return (scores * (words > 0)[..., None]).sum(1)


batch, accum = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
torch.manual_seed(0)
rows = Sentences(64)
net = Pooled()
model = DistributedDataParallel(net)
optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
sampler = DistributedSampler(rows)
loader = DataLoader(rows, batch, sampler=sampler, collate_fn=Masking())

for epoch in range(2):
    sampler.set_epoch(epoch)
    for i, (x, y) in enumerate(loader, 1):
        loss = F.cross_entropy(model(x), y)
        (loss / accum).backward()
        if i % accum == 0:
            optimizer.step()
            optimizer.zero_grad()
