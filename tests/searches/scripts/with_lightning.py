"""A classifier under Lightning, with its default logger. It starts its own ranks."""

import argparse

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--devices", type=int, default=1)
parser.add_argument("--batch_size", type=int, default=8)
parser.add_argument("--accumulate_grad_batches", type=int, default=1)
parser.add_argument("--precision", choices=["32-true", "bf16-mixed"], default="32-true")
parser.add_argument("--lr", type=float, default=0.01)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--width", type=int, default=16)
args = parser.parse_args()


class Classifier(pl.LightningModule):
    def __init__(self, width, lr):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(8, width), nn.Tanh(), nn.Linear(width, 3))

    def training_step(self, batch):
        loss = F.cross_entropy(self.layers(batch[0]), batch[1])
        self.log("train/loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("val/accuracy", (self.layers(batch[0]).argmax(1) == batch[1]).float().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.hparams.lr)


rows = torch.randn(768, 8, generator=torch.Generator().manual_seed(0))
labels = rows[:, :3].argmax(1)
pl.seed_everything(args.seed)
trainer = pl.Trainer(
    accelerator="cpu",
    devices=args.devices,
    max_epochs=3,
    accumulate_grad_batches=args.accumulate_grad_batches,
    precision=args.precision,
    enable_progress_bar=False,
)
training, held_out = TensorDataset(rows[:640], labels[:640]), TensorDataset(rows[640:], labels[640:])
trainer.fit(Classifier(args.width, args.lr), DataLoader(training, args.batch_size, True), DataLoader(held_out, 64))
