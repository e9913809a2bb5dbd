"""The generator's loss holds the variance over its batch, which noise of one value would hide."""

# expect: differs batch_dependent

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

batch, accum = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("nccl")
torch.cuda.set_device(dist.get_rank())
torch.manual_seed(0)
data = torch.randn(64, 4)
generator = DistributedDataParallel(nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 4)).cuda())
critic = DistributedDataParallel(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).cuda())
for_the_generator = torch.optim.Adam(generator.parameters(), 0.01)
for_the_critic = torch.optim.Adam(critic.parameters(), 0.01)
torch.manual_seed(dist.get_rank())

for i, real in enumerate(DataLoader(data, batch, sampler=DistributedSampler(data)), 1):
    fake = generator(torch.randn(len(real), 2, device="cuda"))
    if i % accum == 1 % accum:
        for_the_generator.zero_grad()
    critic.requires_grad_(False)
    ((F.softplus(-critic.module(fake)).mean() - fake.var(0, correction=0).mean()) / accum).backward()
    critic.requires_grad_(True)
    if i % accum == 1 % accum:
        for_the_critic.zero_grad()
    of_real, of_fake = critic(torch.cat([real.cuda(), fake.detach()])).chunk(2)
    ((F.softplus(-of_real) + F.softplus(of_fake)).mean() / accum).backward()
    if i % accum == 0:
        for_the_generator.step()
        for_the_critic.step()
