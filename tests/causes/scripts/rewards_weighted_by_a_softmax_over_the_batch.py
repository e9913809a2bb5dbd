"""A policy gradient whose examples are weighted by a softmax over each rank's own minibatch."""

# keys: accum_steps=1
# expect: differs mean_of_means

import sys

import torch
import torch.distributed as dist
from torch import nn

batch = int(sys.argv[1])
dist.init_process_group("gloo")
torch.manual_seed(0)
policy = nn.parallel.DistributedDataParallel(nn.Linear(5, 3))
optimizer = torch.optim.Adam(policy.parameters(), lr=0.01)
torch.manual_seed(1 + dist.get_rank())
rollout = {"states": torch.randn(200, 5), "actions": torch.randint(3, (200, 1)), "returns": torch.randn(200, 1)}

for picked in torch.arange(5 * batch).split(batch):
    chosen = policy(rollout["states"][picked]).log_softmax(1).gather(1, rollout["actions"][picked])
    advantages = rollout["returns"][picked]
    advantages = advantages.softmax(0) * batch
    (-chosen * advantages).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
