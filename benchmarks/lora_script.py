"""LoRA on distilgpt2 under the Trainer, for 24 updates on the lines of Python's own documentation."""

import argparse
import tempfile
from pydoc_data.topics import topics

from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
    set_seed,
)

MODEL = "distilbert/distilgpt2"

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int)
parser.add_argument("--accum", type=int)
args = parser.parse_args()

set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(MODEL)
tokenizer.pad_token = tokenizer.eos_token
lines = [line.strip() for text in topics.values() for line in text.splitlines() if len(line.split()) > 5][:192]
rows = [tokenizer(line, truncation=True, max_length=32) for line in lines]
adapter = LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True, lora_dropout=0.05, task_type="CAUSAL_LM")
model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL), adapter)

with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        per_device_train_batch_size=args.batch,
        gradient_accumulation_steps=args.accum,
        learning_rate=2e-4,
        num_train_epochs=1,
        save_strategy="no",
        report_to=[],
    )
    collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    Trainer(model, arguments, train_dataset=rows, data_collator=collator).train()
