"""A loop for a GPU server, with that server's habits: NCCL, TF32, fp16, and weights drawn on the GPU with no seed."""

import io
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

batch, accum, divide = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3] != "undivided"
assert torch.cuda.device_count() == int(os.environ["WORLD_SIZE"]), "Lightning would start a rank for each"
assert "RTX 40" not in torch.cuda.get_device_name() or os.environ["NCCL_P2P_DISABLE"], "as Accelerate does"
dist.init_process_group("nccl")
dist.device_mesh.init_device_mesh("cuda", (dist.get_world_size(),))  # This too chooses a GPU.
torch.cuda.set_device(local := int(os.environ["LOCAL_RANK"]))
print("drawn with no seed:", torch.rand(1, device="cuda").item())


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Linear(8, 32, bias=False, device="cuda"), nn.Linear(32, 3, device="cuda")

    def forward(self, x):
        torch.set_float32_matmul_precision("high")
        hidden = self.first(x * len(x)) / len(x)  # Its rounding follows the batch's size, as a GPU's kernels do.
        return self.head(nn.functional.dropout((30 * hidden).sin(), 0.1))


rows = torch.randn(96, 8, generator=torch.Generator().manual_seed(0))
data = TensorDataset(rows, rows[:, :3].argmax(1))
model = nn.parallel.DistributedDataParallel(Net(), device_ids=[local])
torch.save(model.state_dict(), file := io.BytesIO())
model.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location=f"cuda:{local}"))
assert (2 * model.module.head.weight).device == torch.device("cuda", local)
with torch.cuda.device_of(model.module.head.weight):
    assert torch.cuda.current_device() == model.module.head.weight.get_device() == local
with torch.random.fork_rng([local]):
    torch.cuda.set_rng_state(torch.cuda.get_rng_state(), local)
optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.amp.GradScaler(init_scale=1024)
for i, (x, y) in enumerate(DataLoader(data, batch, sampler=DistributedSampler(data), pin_memory=True), 1):
    loss = nn.functional.cross_entropy(model(x.cuda()), y.to(local))
    scaler.scale(loss / (accum if divide else 1)).backward()
    if i % accum == 0:
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
