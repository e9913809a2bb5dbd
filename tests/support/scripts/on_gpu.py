"""A small fp16 loop on the first GPU, or on the CPU where there is none."""

import sys

import torch

batch, accum, divide = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3] != "undivided"
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
rows = torch.utils.data.TensorDataset(torch.randn(128, 8), torch.randint(3, (128,)))
model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Dropout(0.1), torch.nn.Linear(32, 3)).to(device)
optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.amp.GradScaler(device, init_scale=1024)
for i, (x, y) in enumerate(torch.utils.data.DataLoader(rows, batch), 1):
    with torch.autocast(device, torch.float16):
        loss = torch.nn.functional.cross_entropy(model(x.to(device)), y.to(device))
    scaler.scale(loss / (accum if divide else 1)).backward()
    if i % accum == 0:
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
