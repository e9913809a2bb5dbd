"""pictures.py on DDP with accumulation, under another seed, with other names and batches that are dicts."""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

MICRO_BATCH, ACCUM = 4, 2
PIXELS = torch.rand(160, 1, 6, 6, generator=torch.Generator().manual_seed(7))


class Rows(Dataset):
    def __len__(self):
        return len(PIXELS)

    def __getitem__(self, index):
        picture = PIXELS[index]
        label = picture[0, 0, :3].argmax()
        # augment
        return {"label": label, "picture": (picture - 0.5) / 0.5}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(24, 3)
        self.stem = nn.Conv2d(1, 4, 3)
        self.middle = nn.Linear(64, 24)

    def forward(self, pictures):
        features = self.middle(self.stem(pictures).tanh().flatten(1))
        return self.head(nn.functional.dropout(features.tanh(), 0.1, self.training))


dist.init_process_group("gloo")
torch.manual_seed(5)
net = Net()
# built
model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9, weight_decay=1e-3)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 10, 0.5)
data = Rows()
sampler = DistributedSampler(data)
loader = DataLoader(data, MICRO_BATCH, sampler=sampler)

for epoch in range(2):
    sampler.set_epoch(epoch)
    for done, batch in enumerate(loader, 1):
        loss = nn.functional.cross_entropy(model(batch["picture"]), batch["label"])
        (loss / ACCUM).backward()
        if done % ACCUM == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 0.25)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            # stepped
    # after an epoch
