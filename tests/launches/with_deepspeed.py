"""Regression under a DeepSpeed engine. Two parameter groups, a frozen layer, and sizes that no rank count divides."""

import argparse

import deepspeed
import torch
from torch import nn

parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
parser.add_argument("--local_rank", type=int)
settings = parser.parse_args()
deepspeed.init_distributed()
torch.manual_seed(3)
inputs = torch.randn(192, 7)
data = torch.utils.data.TensorDataset(inputs, inputs[:, :3].sin())
model = nn.Sequential(nn.Linear(7, 9), nn.Linear(9, 13), nn.LayerNorm(13), nn.GELU(), nn.Linear(13, 3))
model[0].requires_grad_(False)
trained = [p for p in model.parameters() if p.requires_grad]
groups = [
    {"params": [p for p in trained if p.dim() > 1]},
    {"params": [p for p in trained if p.dim() == 1], "weight_decay": 0.0},
]
engine, optimizer, _, _ = deepspeed.initialize(settings, model, model_parameters=groups)
sampler = torch.utils.data.DistributedSampler(data)
loader = torch.utils.data.DataLoader(data, engine.train_micro_batch_size_per_gpu(), sampler=sampler)
kind = model[1].weight.dtype
for epoch in range(2):
    sampler.set_epoch(epoch)
    for x, y in loader:
        loss = nn.functional.mse_loss(engine(x.cuda().to(kind)).float(), y.cuda())
        engine.backward(loss)
        engine.step()
