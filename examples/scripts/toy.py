"""The data and the model that the example scripts share. Each script marks its faulty line with the fix."""

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

torch.manual_seed(0)
points = torch.randn(512, 2)
data = TensorDataset(points, (points[:, 0] > 0).long() + 2 * (points[:, 1] > 0).long())  # which quadrant?


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 4))


def distributed(batch: int) -> tuple[nn.parallel.DistributedDataParallel, DataLoader]:
    torch.distributed.init_process_group("gloo")
    return nn.parallel.DistributedDataParallel(network()), DataLoader(data, batch, sampler=DistributedSampler(data))
