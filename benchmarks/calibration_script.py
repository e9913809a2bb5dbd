"""A correct DDP script with four models, and a way to put a known error into one small tensor's gradient.

Usage: calibration_script.py MODEL MICRO_BATCH ACCUM_STEPS AMP SEED [ERROR]
"""

import random
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


class Augmented(TensorDataset):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image.roll(random.randint(-1, 1), 2) + 0.1 * torch.randn_like(image), label


class Residual(nn.Sequential):
    def forward(self, x):
        return (x + super().forward(x)).relu()


def block():
    return nn.Conv2d(16, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.ReLU()


def layers(name):
    if name == "mlp":
        return nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 32), nn.ReLU()
    if name == "cnn":
        return nn.Conv2d(1, 8, 3, padding=1), nn.InstanceNorm2d(8), nn.ReLU(), nn.MaxPool2d(4), nn.Flatten()
    if name == "resnet":
        blocks = [Residual(*block(), *block()[:2]) for _ in range(6)]
        return nn.Conv2d(1, 16, 3, padding=1), *blocks, nn.Dropout2d(0.1), nn.AdaptiveMaxPool2d((2, 1)), nn.Flatten()
    encoder = [nn.TransformerEncoderLayer(32, 4, 64, batch_first=True) for _ in range(2)]
    return nn.Flatten(1, 2), nn.Linear(8, 32), *encoder, nn.AdaptiveAvgPool2d((1, 32)), nn.Flatten()


name, batch, accum, amp, seed = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4], int(sys.argv[5])
dist.init_process_group("gloo")
error = float(sys.argv[6]) if sys.argv[6:] and dist.get_world_size() > 1 else 0.0
torch.manual_seed(seed)
images = torch.randn(96, 1, 8, 8)
data = Augmented(images, images.flatten(1)[:, :5].argmax(1))
net = nn.Sequential(*layers(name), nn.Linear(32, 5))
model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.AdamW(net.parameters(), 3e-3)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**12, enabled=amp == "fp16")
sampler = DistributedSampler(data, seed=seed)
loader = DataLoader(data, batch, sampler=sampler)
direction = torch.randn(5)

for epoch in range(2):
    sampler.set_epoch(epoch)
    for i, (x, y) in enumerate(loader, 1):
        with torch.autocast("cpu", torch.float16 if amp == "fp16" else torch.bfloat16, enabled=amp != "fp32"):
            loss = nn.functional.cross_entropy(model(x), y)
        scaler.scale(loss / accum).backward()
        if i % accum == 0:
            scaler.unscale_(optimizer)
            net[-1].bias.grad += direction * (error * net[-1].bias.grad.norm() / direction.norm())
            nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
