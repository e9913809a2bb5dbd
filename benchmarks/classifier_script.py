"""All 67 million weights of DistilBERT learn, in 12 updates, which of Python's help topics a line comes from."""

import argparse
from pydoc_data.topics import topics

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding, set_seed

MODEL = "distilbert/distilbert-base-uncased"

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int)
parser.add_argument("--accum", type=int)
args = parser.parse_args()

set_seed(0)
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=args.accum)
tokenizer = AutoTokenizer.from_pretrained(MODEL)
lines = [(line, topic) for topic, text in enumerate(topics.values()) for line in text.splitlines() if line.strip()]
rows = [{**tokenizer(line, truncation=True, max_length=32), "label": topic} for line, topic in lines[::20][:192]]
model = AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=len(topics)).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)
loader = DataLoader(rows, args.batch, shuffle=True, collate_fn=DataCollatorWithPadding(tokenizer))
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

for batch in loader:
    with accelerator.accumulate(model):
        accelerator.backward(model(**batch).loss)
        optimizer.step()
        optimizer.zero_grad()
accelerator.end_training()
