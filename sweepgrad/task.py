"""The public description of something to train."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Task:
    """A model, its data and its loss. It never sees a rank, a scaler or a config.

    Attributes:
        model: builds a new model. Called for each cell, under the seed.
        train: the examples: anything with `len()` and integer indexing, or an IterableDataset.
        loss: (model, batch) -> the mean loss as a scalar tensor, or {name: mean} for terms that are added up.
        count: batch -> what that mean is over (tokens, class weights), or {name: count}. Default: the examples.
        eval: held-out examples, in either form.
        metrics: (model, batch) -> {name: mean over count(batch)}.
        collate: list of examples -> batch. Default: torch's `default_collate`.
        optimizer: model -> Optimizer. Default: AdamW.
        scheduler: (optimizer, steps) -> LRScheduler, which is stepped once for each update.
        predict: (model, batch) -> a tuple of tensors with a row for each example.
        score: (*those tensors, joined over all held-out examples, on the CPU) -> {name: number}, such as F1.
    """

    model: Callable[[], torch.nn.Module]
    train: Any
    loss: Callable[[Any, Any], torch.Tensor | Mapping[str, Any]]
    count: Callable[[Any], Any] | None = None
    eval: Any = None
    metrics: Callable[[Any, Any], Mapping[str, Any]] | None = None
    collate: Callable[[list[Any]], Any] | None = None
    optimizer: Callable[[Any], torch.optim.Optimizer] | None = None
    scheduler: Callable[[Any, int], Any] | None = None
    predict: Callable[[Any, Any], Any] | None = None
    score: Callable[..., Mapping[str, Any]] | None = None
