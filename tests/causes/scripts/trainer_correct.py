"""The Hugging Face Trainer, as it comes."""

# expect: equivalent
# says: CPUs stood in
# has: effective_batch=16

import sys
import tempfile

import torch
from toys import Regressor, sine_points
from transformers import Trainer, TrainingArguments

batch, accum = int(sys.argv[1]), int(sys.argv[2])
torch.manual_seed(3)
rows = sine_points(96)

with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=accum,
        num_train_epochs=2,
        learning_rate=0.01,
        save_strategy="no",
        report_to=[],
    )
    Trainer(Regressor(), arguments, train_dataset=rows).train()
