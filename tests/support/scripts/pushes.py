"""A Trainer that fetches its config from the Hub, logs to MLflow, and pushes each checkpoint and its last model."""

import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments

torch.manual_seed(0)
rows = [{"input_ids": words, "labels": words} for words in torch.randint(50, (48, 8))]
arguments = TrainingArguments(
    "tuned",
    use_cpu=True,
    per_device_train_batch_size=int(sys.argv[1]),
    gradient_accumulation_steps=int(sys.argv[2]),
    num_train_epochs=1,
    logging_steps=1,
    save_steps=3,
    push_to_hub=True,
    report_to=["mlflow"],
)
model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained("org/tiny"))
trainer = Trainer(model, arguments, train_dataset=rows)
trainer.train()
print("pushed", trainer.push_to_hub())
