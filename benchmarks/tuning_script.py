"""A fine-tune of the model in ./model, in bf16, with 512 tokens in an example and 64 examples for each rank."""

import argparse

import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

parser = argparse.ArgumentParser()
parser.add_argument("--batch_size", type=int, default=4)
parser.add_argument("--accum_steps", type=int, default=16)
parser.add_argument("--faulty", action="store_true")
args = parser.parse_args()


class WithItsOwnLoss(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss


model = AutoModelForCausalLM.from_pretrained("model")
torch.manual_seed(0)
tokens = torch.randint(model.config.vocab_size, (4096, 512))
labels = tokens.masked_fill(torch.arange(512) < torch.randint(1, 500, (4096, 1)), -100)
settings = TrainingArguments(
    "out",
    per_device_train_batch_size=args.batch_size,
    gradient_accumulation_steps=args.accum_steps,
    bf16=True,
    gradient_checkpointing=True,
    report_to="none",
)
rows = [{"input_ids": x, "labels": y} for x, y in zip(tokens, labels, strict=True)]
(WithItsOwnLoss if args.faulty else Trainer)(model, settings, train_dataset=rows).train()
