"""What a rank keeps from one cell to the next. None of it is trained, so no cell can change another's numbers."""

import gc
import json
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from sweepgrad.folder.plan import Entry
from sweepgrad.ledger import Sketch
from sweepgrad.measure import wiring
from sweepgrad.runtime import generators, randomness
from sweepgrad.runtime.group import Group
from sweepgrad.spec import inputs
from sweepgrad.spec.cell import Cell
from sweepgrad.training.data import Feed
from sweepgrad.training.loading import build_model, load_task
from sweepgrad.training.preflight import Preflight, run_preflight
from sweepgrad.training.probing import SharedProbes
from sweepgrad.training.replica import Objective
from sweepgrad.training.sources import is_stream

T = TypeVar("T")
COLLECT_ABOVE = 10**6  # parameters: a larger model is freed before the next is built, not when the collector likes


class RankCache:
    """Holds one task and one layout at a time. A job's cells are sorted so that this is enough."""

    def __init__(self, group: Group) -> None:
        wiring.install()
        self.group = group
        self.shared = SharedProbes()
        self._task_key = self._layout_key = ""
        self.preflight: Preflight | None = None
        self.inputs: dict[str, str] = {}  # a stamp of each file that the task has used
        self._modules = inputs.Modules()
        self._first_metrics: tuple[Any, Any] = (None, None)
        self._model_size = 0
        self._generators: list[Any] = []  # that the task's data and functions hold

    def prepare(self, entry: Entry, beat: Callable[[], None]) -> Feed:
        cell = entry.settings
        if self._model_size > COLLECT_ABOVE or self.group.device.type == "cuda":
            gc.collect()
        self.group.free_gpu_memory()
        task_key = json.dumps([entry.source, cell.task, cell.task_args, cell.seed], sort_keys=True)
        layout_key = json.dumps([task_key, cell.batch, cell.accum_steps, cell.num_workers])
        # A task that keeps state of its own is made anew, so that none passes from cell to cell.
        new = task_key != self._task_key or (self.preflight and self.preflight.unrepeatable)
        if new:
            randomness.OWN_GENERATORS.clear()
            self.task, self.inputs = load_task(entry)
            self._task_key, self._layout_key, self.preflight, self._first_metrics = task_key, "", None, (None, None)
        if layout_key != self._layout_key:
            self.feed, self.shared = Feed(self.task, cell, self.group, beat), SharedProbes()
            self._layout_key = layout_key
        if new:
            with inputs.noting() as read:  # A stream opens its files only now.
                self._generators = self.feed.loader.find_generators()
            if is_stream(self.task.train):
                self.inputs |= read
        randomness.OWN_GENERATORS[:] = self._generators
        return self.feed

    def objective(self, cell: Cell) -> tuple[Objective, Preflight]:
        with inputs.noting() as read:
            model = build_model(self.task, cell.seed, self.group.device)
        objective = Objective(self.task, model, self.group.device)
        known = set(map(id, self._generators))
        randomness.OWN_GENERATORS += [own for own in generators.held_by(model) if id(own) not in known]
        if self.preflight:
            randomness.OWN_GENERATORS += self.preflight.hidden_generators
        if any(nn.parameter.is_lazy(p) for p in model.parameters()):
            with torch.no_grad():
                batch = self._any_batch()
                randomness.seed_all(cell.seed)
                objective(batch)
        self._model_size = sum(p.numel() for p in model.parameters())
        self.preflight = self.preflight or run_preflight(objective, self.feed.update(1), cell.amp, self.group)
        self.inputs = read | self._modules.stamps() | self.inputs
        return objective, self.preflight

    def first_metrics(self, cell: Cell, weights: Sketch, evaluate: Callable[[], T]) -> T:
        key = (cell.effective_batch, weights.tobytes())
        if self._first_metrics[0] != key:
            self._first_metrics = (key, evaluate())
        return self._first_metrics[1]

    def _any_batch(self) -> Any:
        return next((micro.batch for micro in self.feed.update(1).micro_batches if micro.batch is not None), None)
