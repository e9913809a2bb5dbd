"""A classifier under the Hugging Face Trainer, with the Trainer's own flags and logger."""

import torch
import torch.nn.functional as F
from torch import nn
from transformers import HfArgumentParser, Trainer, TrainingArguments, set_seed

parser = HfArgumentParser(TrainingArguments)
parser.add_argument("--width", type=int, default=16)
parser.set_defaults(output_dir="out", eval_strategy="epoch", save_strategy="no", logging_steps=10, use_cpu=True)
args, own = parser.parse_args_into_dataclasses()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, own.width), nn.Tanh(), nn.Linear(own.width, 3))

    def forward(self, x, labels):
        logits = self.layers(x)
        return {"loss": F.cross_entropy(logits, labels), "logits": logits}


def accuracy(found):
    return {"accuracy": (found.predictions.argmax(1) == found.label_ids).mean()}


rows = torch.randn(768, 8, generator=torch.Generator().manual_seed(0))
data = [{"x": row, "labels": int(row[:3].argmax())} for row in rows]
set_seed(args.seed)
Trainer(Net(), args, train_dataset=data[:640], eval_dataset=data[640:], compute_metrics=accuracy).train()
