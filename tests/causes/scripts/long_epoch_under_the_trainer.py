"""The Trainer on a large data set that divides evenly among neither ranks nor micro-batches."""

# keys: steps=8
# expect: equivalent
# has: unjudged=[]

import sys
import tempfile

import torch
from toys import Regressor, sine_points
from transformers import Trainer, TrainingArguments

batch, accum = int(sys.argv[1]), int(sys.argv[2])
torch.manual_seed(3)
rows = sine_points(10_003)

with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=accum,
        num_train_epochs=2,
        learning_rate=0.01,
        save_strategy="no",
        report_to=[],
    )
    Trainer(Regressor(), arguments, train_dataset=rows).train()
