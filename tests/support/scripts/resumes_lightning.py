"""Lightning's Trainer. With `--every` it saves within an epoch, whose examples it does not skip on resuming."""

import argparse
import os

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--batch_size", type=int, default=4)
parser.add_argument("--accumulate_grad_batches", type=int, default=2)
parser.add_argument("--every", type=int)
parser.add_argument("--ckpt_path")
args = parser.parse_args()


class Regressor(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(6, 24), nn.GELU(), nn.Linear(24, 2))

    def training_step(self, batch):
        return nn.functional.mse_loss(self.layers(batch[0]), batch[1])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 2)]


pl.seed_everything(3)
rows = torch.randn(64, 6)
saving = pl.callbacks.ModelCheckpoint("out", save_last=True, every_n_train_steps=args.every)
trainer = pl.Trainer(
    accelerator="cpu",
    strategy="ddp",
    devices=int(os.environ["WORLD_SIZE"]),
    max_epochs=3,
    accumulate_grad_batches=args.accumulate_grad_batches,
    callbacks=[saving],
    enable_progress_bar=False,
)
loader = DataLoader(TensorDataset(rows, rows[:, :2].sin()), args.batch_size, shuffle=True)
trainer.fit(Regressor(), loader, ckpt_path=args.ckpt_path)
