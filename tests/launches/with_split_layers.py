"""A small language model whose layers are split over --tp ranks, and sharded over the rest. Few sizes divide evenly."""

import argparse

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

parser = argparse.ArgumentParser()
parser.add_argument("--tp", type=int, default=2)
parser.add_argument("--global_batch_size", type=int, default=8)
parser.add_argument("--accum_steps", type=int, default=2)
flags = parser.parse_args()
dist.init_process_group("nccl")
shape = (dist.get_world_size() // flags.tp, flags.tp)
mesh = dist.device_mesh.init_device_mesh("cuda", shape, mesh_dim_names=("dp", "tp"))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(22, 9), nn.LayerNorm(9), nn.Linear(9, 22)
        self.up, self.down = nn.Linear(9, 14), nn.Linear(14, 9)

    def forward(self, tokens):
        hidden = self.embed(tokens)
        return self.head(hidden + self.down(F.gelu(self.up(self.norm(hidden)))))


torch.manual_seed(0)
tokens = torch.randint(22, (96, 7))
model = Model().cuda()
plain = {"up": ColwiseParallel(), "down": RowwiseParallel(), "head": ColwiseParallel(output_layouts=Replicate())}
by_position = {
    "embed": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
    "norm": SequenceParallel(),
    "up": ColwiseParallel(input_layouts=Shard(1)),
    "down": RowwiseParallel(output_layouts=Shard(1)),
    "head": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
}
parallelize_module(model, mesh["tp"], plain)
fully_shard(model, mesh=mesh["dp"])
optimizer = torch.optim.AdamW(model.parameters(), 0.02, foreach=False)
sampler = torch.utils.data.DistributedSampler(tokens, shape[0], mesh["dp"].get_local_rank())
size = flags.global_batch_size // shape[0] // flags.accum_steps
for done, batch in enumerate(torch.utils.data.DataLoader(tokens, size, sampler=sampler), 1):
    batch = batch.cuda()
    loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
    (loss / flags.accum_steps).backward()
    if done % flags.accum_steps == 0:
        optimizer.step()
        optimizer.zero_grad()
