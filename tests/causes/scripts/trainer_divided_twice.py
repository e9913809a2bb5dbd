"""The Trainer divides the loss by accum, and so does this subclass."""

# expect: differs gradient_scale
# says: Take this division by 2 out

import sys
import tempfile

import torch
from toys import Regressor, sine_points
from transformers import Trainer, TrainingArguments

batch, accum = int(sys.argv[1]), int(sys.argv[2])
torch.manual_seed(3)
rows = sine_points(96)


class DividingTrainer(Trainer):
    def compute_loss(self, model, examples, **_):
        return model(**examples)["loss"] / accum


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
    DividingTrainer(Regressor(), arguments, train_dataset=rows).train()
