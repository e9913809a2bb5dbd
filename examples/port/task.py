"""The model and the data that both scripts train on: a small GPT-2, on rows of numbers that count upwards."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel


def model() -> GPT2LMHeadModel:
    return GPT2LMHeadModel(GPT2Config(vocab_size=64, n_positions=16, n_embd=32, n_layer=1, n_head=2))


def rows() -> list[dict[str, torch.Tensor]]:
    lines = [(start + torch.arange(16) * stride) % 64 for start in range(64) for stride in (1, 2, 3)]
    return [{"input_ids": line, "labels": line.index_fill(0, torch.tensor(0), -100)} for line in lines]
