"""Both losses are the same function. The generator's reaches the critic, whose next zero_grad() clears that."""

# keys: world_size=1 accum_steps=1
# expect: equivalent
# has: effective_batch=16

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

generator = nn.Linear(2, 4)
critic = nn.Sequential(*(layer for _ in range(8) for layer in (nn.Linear(4, 4), nn.Tanh())), nn.Linear(4, 1))
for_the_generator, for_the_critic = (torch.optim.Adam(net.parameters()) for net in (generator, critic))


def loss(x, label):
    return F.binary_cross_entropy_with_logits(critic(x), torch.full((len(x), 1), label))


for real in DataLoader(torch.randn(64, 4), int(sys.argv[1])):
    fake = generator(torch.randn(len(real), 2))
    critic.zero_grad()
    loss(real, 1.0).backward()
    loss(fake.detach(), 0.0).backward()
    for_the_critic.step()
    generator.zero_grad()
    loss(fake, 1.0).backward()
    for_the_generator.step()
