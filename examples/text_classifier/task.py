"""Is a line of Python's manual about the built-in types? A text classifier with F1, AUROC and a scheduler.

sweepgrad -cd examples/text_classifier/conf -m world_size=1,3 accum_steps=1,2
sweepgrad -cd examples/text_classifier/conf -m model=bag,conv scheduler=cosine,warmup lr=0.001,0.03 seed=0,1,2
"""

import re
import zlib
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from hydra.utils import instantiate
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from sweepgrad import Task

Example = tuple[Tensor, float]
Batch = tuple[Tensor, Tensor]


def examples(vocabulary: int) -> list[Example]:
    """Words are hashed, and 0 is kept for padding. About a quarter of the lines have the label 1."""
    labels = {
        tuple(re.findall(r"[a-z]+", line.lower())): float(name.startswith(("types", "string-methods")))
        for name in sorted(topics)
        for line in topics[name].splitlines()
    }
    return [
        (torch.tensor([1 + zlib.crc32(word.encode()) % (vocabulary - 1) for word in words]), label)
        for words, label in labels.items()
        if len(words) >= 6
    ]


def collate(chosen: list[Example]) -> Batch:
    lines, labels = zip(*chosen, strict=True)
    return pad_sequence(list(lines), batch_first=True), torch.tensor(labels)


def loss(model: nn.Module, batch: Batch) -> Tensor:
    return F.binary_cross_entropy_with_logits(model(batch[0]), batch[1])


def predict(model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
    return model(batch[0]), batch[1].bool()


def score(logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """Neither is a mean over examples, so neither could be one of Task.metrics. scikit-learn's would do here too."""
    said = logits > 0
    margins = logits[labels, None] - logits[~labels]
    return {
        "f1": 2 * (said & labels).sum() / (said.sum() + labels.sum()),
        "auroc": (margins.sign().double().mean() + 1) / 2,
    }


def task(model: dict[str, Any], scheduler: dict[str, Any]) -> Task:
    """Each argument is the config of the group with its name."""
    every = examples(model["vocabulary"])
    return Task(
        model=lambda: instantiate(model),
        train=[example for place, example in enumerate(every) if place % 8],
        eval=every[::8],
        collate=collate,
        loss=loss,
        scheduler=lambda optimizer, steps: instantiate(scheduler, optimizer=optimizer),
        predict=predict,
        score=score,
    )
