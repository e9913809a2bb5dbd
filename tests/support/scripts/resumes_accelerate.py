"""Accelerate's save_state in the middle of the second epoch. With `--own-schedule` that lacks the scheduler."""

import argparse

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--batch_size", type=int, default=4)
parser.add_argument("--gradient_accumulation_steps", type=int, default=2)
parser.add_argument("--resume")
parser.add_argument("--own-schedule", action="store_true")
args = parser.parse_args()

accum = args.gradient_accumulation_steps
loading = DataLoaderConfiguration(use_seedable_sampler=True)
accelerator = Accelerator(
    gradient_accumulation_steps=accum, dataloader_config=loading, step_scheduler_with_optimizer=False
)
torch.manual_seed(3)
rows = torch.randn(64, 6)
model = nn.Sequential(nn.Linear(6, 24), nn.GELU(), nn.Dropout(0.1), nn.Linear(24, 2))
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda update: 1 - update / 20)
loader = DataLoader(TensorDataset(rows, rows[:, :2].sin()), args.batch_size, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
if not args.own_schedule:
    accelerator.register_for_checkpointing(schedule)

done = 0
if args.resume:
    accelerator.load_state(args.resume)
    done = int(args.resume.rpartition("_")[2])
first, skipped = divmod(done, len(loader) // accum)
for epoch in range(first, 3):
    loader.set_epoch(epoch)
    batches = accelerator.skip_first_batches(loader, skipped * accum) if epoch == first and skipped else loader
    batches.set_epoch(epoch)
    for x, y in batches:
        with accelerator.accumulate(model):
            accelerator.backward(nn.functional.mse_loss(model(x), y))
            optimizer.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            schedule.step()
            done += 1
            if done % 5 == 0:
                accelerator.save_state(f"out/step_{done}")
