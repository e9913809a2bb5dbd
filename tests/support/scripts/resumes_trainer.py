"""The Hugging Face Trainer, which saves in the middle of its second epoch. With `--only-model` it saves too little."""

import argparse

import torch
from torch import nn
from transformers import Trainer, TrainingArguments

parser = argparse.ArgumentParser()
parser.add_argument("--per_device_train_batch_size", type=int, default=4)
parser.add_argument("--gradient_accumulation_steps", type=int, default=2)
parser.add_argument("--save_steps", type=int, default=5)
parser.add_argument("--resume_from_checkpoint", nargs="?", const=True)
parser.add_argument("--only-model", action="store_true")
parser.add_argument("--ignore_data_skip", action="store_true")
args = parser.parse_args()


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(6, 24), nn.GELU(), nn.Dropout(0.1), nn.Linear(24, 2))

    def forward(self, x, labels):
        return {"loss": nn.functional.mse_loss(self.layers(x), labels)}


torch.manual_seed(3)
rows = [{"x": x, "labels": x[:2].sin()} for x in torch.randn(64, 6)]
arguments = TrainingArguments(
    "out",
    per_device_train_batch_size=args.per_device_train_batch_size,
    gradient_accumulation_steps=args.gradient_accumulation_steps,
    num_train_epochs=4,
    learning_rate=0.01,
    save_steps=args.save_steps,
    save_only_model=args.only_model,
    ignore_data_skip=args.ignore_data_skip,
    report_to=[],
)
Trainer(Regressor(), arguments, train_dataset=rows).train(args.resume_from_checkpoint)
