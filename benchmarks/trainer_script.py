"""A small GPT-2, with its dropout, under the Trainer: trainer_script.py MICRO_BATCH ACCUM_STEPS"""

import sys
import tempfile

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

torch.manual_seed(0)
rows = [{"input_ids": words, "labels": words} for words in torch.randint(100, (256, 32))]
model = GPT2LMHeadModel(GPT2Config(vocab_size=100, n_positions=32, n_embd=64, n_layer=2, n_head=2))

with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        per_device_train_batch_size=int(sys.argv[1]),
        gradient_accumulation_steps=int(sys.argv[2]),
        num_train_epochs=2,
        save_strategy="no",
        report_to=[],
    )
    Trainer(model, arguments, train_dataset=rows).train()
