"""The script that works. By default the Trainer clips at 1.0, and takes the learning rate down to zero."""

import task
from transformers import Trainer, TrainingArguments

arguments = TrainingArguments(
    "out", per_device_train_batch_size=16, num_train_epochs=2, learning_rate=3e-3, save_strategy="no", report_to="none"
)
Trainer(task.model(), arguments, train_dataset=task.rows()).train()
