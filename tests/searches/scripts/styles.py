"""One process whose updates each hold 12 examples, in the style that its argument names. It logs what it works out."""

import sys

import torch
import wandb
from torch import nn
from torch.utils.data import DataLoader

style = sys.argv[1]
torch.manual_seed(0)
net, other, rows = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)), nn.Linear(4, 1), torch.randn(120, 4)
optimizers = [] if style == "by_hand" else [torch.optim.SGD(one.parameters(), 0.01) for one in (net, other)]
scaler = torch.amp.GradScaler("cpu", enabled=style == "scaled")
run = wandb.init()


def loss_of(x):
    return net(x).square().mean()


def batches():
    if style == "workers":
        yield from DataLoader(rows, 6, num_workers=1)
    if style == "two_loaders":
        yield from map(torch.cat, zip(DataLoader(rows[:40], 2), DataLoader(rows[40:], 4), strict=True))
    for place in range(0, 120, 6) if style not in ("workers", "two_loaders") else ():
        if style == "loader_to_evaluate":
            for x in DataLoader(rows[:20], 5):
                with torch.no_grad():
                    net(x)
        yield rows[place : place + 6]


forward = torch.compile(loss_of, backend="eager", fullgraph=True) if style == "compiled_function" else loss_of
if style == "by_hand":
    for x in rows.split(12):
        (loss := forward(x)).backward()
        run.log({"own_loss": loss})
        with torch.no_grad():
            for parameter in net.parameters():
                parameter -= 0.01 * parameter.grad
        net.zero_grad()
    sys.exit()
total = 0.0
for number, x in enumerate(batches(), 1):
    scaler.scale(loss := forward(x) / 2).backward()
    total += loss.item()
    if number % 2 == 0:
        scaler.unscale_(optimizers[0])
        norm = nn.utils.get_total_norm([parameter.grad for parameter in net.parameters()])
        if style == "two_loaders":
            nn.utils.clip_grad_norm_(net[0].parameters(), 0.01)
            nn.utils.clip_grad_value_(net[1].parameters(), 0.01)
        scaler.step(optimizers[0])
        optimizers[1].step()
        scaler.update()
        net.zero_grad()
        run.log({"own_loss": total, "own_norm": norm})
        total = 0.0
