"""Fine-tune a Hugging Face causal LM on ragged lines. Needs the `hf` extra.

sweepgrad -m task=examples/causal_lm.py world_size=2 loss_norm=count,mean_of_means effective_batch=8 steps=3
"""

from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from sweepgrad import Task


def task(name: str = "distilbert/distilgpt2") -> Task:
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    lines = [line.strip() for text in topics.values() for line in text.splitlines() if len(line.split()) > 3]

    def collate(texts: list[str]) -> dict[str, torch.Tensor]:
        batch = dict(tokenizer(texts, padding=True, truncation=True, max_length=32, return_tensors="pt"))
        return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}

    return Task(
        model=lambda: AutoModelForCausalLM.from_pretrained(name),
        train=lines[16:],
        eval=lines[:16],
        collate=collate,
        loss=lambda model, batch: model(**batch).loss,
        count=lambda batch: (batch["labels"][:, 1:] != -100).sum(),  # The model shifts its labels by one.
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=5e-5),
    )
