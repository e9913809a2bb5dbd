"""One regression task under Accelerate, Fabric or the Hugging Face Trainer; --faulty adds a classic mistake."""

import argparse
import os
import tempfile

import torch
from torch import nn
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser()
parser.add_argument("framework")
parser.add_argument("--batch", type=int)
parser.add_argument("--accum", type=int)
parser.add_argument("--faulty", action="store_true")
args = parser.parse_args()

torch.manual_seed(3)
inputs = torch.randn(96, 6)
rows = [{"x": x, "labels": x[:2].sin()} for x in inputs]


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(6, 24), nn.GELU(), nn.Linear(24, 2))

    def forward(self, x, labels):
        return {"loss": nn.functional.mse_loss(self.layers(x), labels)}


def with_accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=args.accum)
    net = Regressor()
    loader = DataLoader(rows, args.batch, shuffle=True)
    model, optimizer, loader = accelerator.prepare(net, torch.optim.SGD(net.parameters(), 0.1), loader)
    for _ in range(2):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch)["loss"])
                if accelerator.sync_gradients or args.faulty:
                    accelerator.clip_grad_norm_(model.parameters(), 0.1)  # line: clip
                optimizer.step()
                optimizer.zero_grad()


def with_fabric():
    from lightning_fabric import Fabric

    fabric = Fabric(accelerator="cpu", strategy="ddp", devices=int(os.environ["LOCAL_WORLD_SIZE"]))
    fabric.launch()
    net = Regressor()
    model, optimizer = fabric.setup(net, torch.optim.Adam(net.parameters(), 0.01))
    loader = fabric.setup_dataloaders(DataLoader(rows, args.batch, shuffle=True))
    for _ in range(2):
        for i, batch in enumerate(loader, 1):
            with fabric.no_backward_sync(model, enabled=i % args.accum != 0):
                fabric.backward(model(**batch)["loss"] / (1 if args.faulty else args.accum))
            if i % args.accum == 0:
                fabric.clip_gradients(model, optimizer, max_norm=0.1)
                optimizer.step()
                optimizer.zero_grad()


def with_trainer():
    from transformers import Trainer, TrainingArguments

    class DividingAgain(Trainer):
        def compute_loss(self, model, batch, **_):
            return model(**batch)["loss"] / args.accum

    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            use_cpu=True,
            per_device_train_batch_size=args.batch,
            gradient_accumulation_steps=args.accum,
            num_train_epochs=2,
            learning_rate=0.01,
            save_strategy="no",
            report_to=[],
        )
        (DividingAgain if args.faulty else Trainer)(Regressor(), arguments, train_dataset=rows).train()


{"accelerate": with_accelerate, "fabric": with_fabric, "trainer": with_trainer}[args.framework]()
