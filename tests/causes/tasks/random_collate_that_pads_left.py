"""The same with the padding on the left, and masked out as it should be."""

# expect: equivalent

import torch
import torch.nn.functional as F
from mlp import examples
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from sweepgrad import Task


def collate(rows):
    words = pad_sequence([words for words, _ in rows], batch_first=True, padding_side="left")
    return words.masked_fill((torch.rand(words.shape) < 0.1) & (words > 0), 1), torch.stack([y for _, y in rows])


def loss(model, batch):
    return F.cross_entropy((model(batch[0]) * (batch[0] > 0)[..., None]).sum(1), batch[1])


def task(size=48):
    rows = [(torch.randint(2, 9, (1 + number % 13,)), y) for number, (_, y) in enumerate(examples(size))]
    return Task(lambda: nn.Embedding(9, 6), rows, loss, collate=collate)
