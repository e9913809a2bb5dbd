"""One process and plain PyTorch: the script that the others are held against."""

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Pictures(Dataset):
    def __init__(self):
        self.pixels = torch.rand(160, 1, 6, 6, generator=torch.Generator().manual_seed(7))

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, index):
        picture = self.pixels[index]
        label = picture[0, 0, :3].argmax()
        # augment
        return 2 * picture - 1, label


torch.manual_seed(0)
model = nn.Sequential(
    nn.Conv2d(1, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(64, 24), nn.Tanh(), nn.Dropout(0.1), nn.Linear(24, 3)
)
# built
optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9, weight_decay=1e-3)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 10, 0.5)
loader = DataLoader(Pictures(), 16, shuffle=True)

for _ in range(2):
    for pictures, labels in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(pictures), labels).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        optimizer.step()
        schedule.step()
        # stepped
    # after an epoch
