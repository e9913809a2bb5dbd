"""A small GPT-2, with its dropout, under the Trainer."""

import argparse
import tempfile

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int)
parser.add_argument("--accum", type=int)
parser.add_argument("--bf16", action="store_true")
parser.add_argument("--faulty", action="store_true", help="average the micro-batches' means, over lines of any length")
args = parser.parse_args()


class MeanOfMeans(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss / args.accum


torch.manual_seed(0)
lines, lengths = torch.randint(100, (256, 32)), torch.randint(4, 33, (256, 1))
labels = lines.masked_fill(torch.arange(32) >= lengths, -100)
rows = [{"input_ids": words, "labels": targets} for words, targets in zip(lines, labels, strict=True)]
model = GPT2LMHeadModel(GPT2Config(vocab_size=100, n_positions=32, n_embd=64, n_layer=2, n_head=2))

with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        bf16=args.bf16,
        per_device_train_batch_size=args.batch,
        gradient_accumulation_steps=args.accum,
        num_train_epochs=2,
        save_strategy="no",
        report_to=[],
    )
    (MeanOfMeans if args.faulty else Trainer)(model, arguments, train_dataset=rows).train()
