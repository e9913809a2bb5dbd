"""Import a task, build its model, and say clearly what is wrong with either."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from sweepgrad.errors import TaskError
from sweepgrad.folder.plan import Entry
from sweepgrad.runtime import imports
from sweepgrad.runtime.numerics import out_of_memory
from sweepgrad.runtime.randomness import seed_all
from sweepgrad.spec import inputs, source
from sweepgrad.spec.cell import BUILT_IN
from sweepgrad.task import Task
from sweepgrad.training.sources import is_stream

_modules: dict[tuple[Path, str], tuple[ModuleType, dict[str, str]]] = {}  # by file and fingerprint


@contextlib.contextmanager
def blaming_the_task(doing: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        if isinstance(error, TaskError) or out_of_memory(error):
            raise
        raise TaskError(f"{doing} raised {type(error).__name__}: {error}") from error


def load_task(entry: Entry) -> tuple[Task, dict[str, str]]:
    """The task, and a stamp of each data or config file that was read to make it."""
    cell = entry.settings
    found = source.locate(cell, entry.import_path)
    if (key := (found.path, entry.source)) not in _modules:
        source.require_unchanged(cell, entry.source, entry.import_path)
        if cell.task not in BUILT_IN:
            sys.path[:0] = [str(Path.cwd()), *(folder for folder in entry.import_path if folder not in sys.path)]
            home = Path.cwd() if found.module else found.path.parent
            imports.put_first(str(home), source.own_files(found, entry.import_path))
        seed_all(0)  # Data that is made on import is the same on every rank, whichever cell comes first.
        with blaming_the_task(f"Importing {found.path}"), inputs.noting() as read:
            _modules[key] = _import(found), read
        source.require_unchanged(cell, entry.source, entry.import_path)
    module, read_on_import = _modules[key]
    seed_all(cell.seed)
    with blaming_the_task(f"{found.function}() in {found.path}"), inputs.noting() as read:
        task = getattr(module, str(found.function))(**cell.task_args)
    if not isinstance(task, Task):
        raise TaskError(f"{found.function}() in {found.path} returned {type(task).__name__}. Return a sweepgrad.Task.")
    _check(task)
    return task, read_on_import | read


def _import(found: source.Source) -> ModuleType:
    if found.module:
        return importlib.import_module(found.module)
    name = found.path.stem if found.path.stem not in sys.modules else f"{found.path.stem}_{len(_modules)}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(found.path)
    # Compiled from the source: a cached .pyc can outlive an edit that keeps the file's size and second.
    exec(compile(found.path.read_bytes(), found.path, "exec", dont_inherit=True), vars(module))
    return module


def _check(task: Task) -> None:
    if isinstance(task.model, nn.Module):
        raise TaskError("Task.model is a model. Give a function that builds one, as in model=lambda: Net().")
    for name in ("model", "loss", "count", "metrics", "collate", "optimizer", "scheduler", "predict", "score"):
        value = getattr(task, name)
        if not callable(value) and (value is not None or name in ("model", "loss")):
            raise TaskError(f"Task.{name} is {type(value).__name__}. Give a function.")
    if (task.predict is None) != (task.score is None):
        given, missing = ("predict", "score") if task.predict else ("score", "predict")
        raise TaskError(f"Task.{given} is given without Task.{missing}. Give both: score gets what predict returns.")
    if task.score and task.eval is None:
        raise TaskError("Task.score is given without Task.eval. Give it held-out examples.")
    _check_data("train", task.train)
    if task.eval is not None:
        _check_data("eval", task.eval)


def _check_data(name: str, data: Any) -> None:
    if is_stream(data):
        return
    if isinstance(data, torch.utils.data.DataLoader):
        raise TaskError(f"Task.{name} is a DataLoader. Give its .dataset: sweepgrad makes the batches.")
    if not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise TaskError(
            f"Task.{name} is {type(data).__name__}. Give examples that have len() and an index, or an IterableDataset."
        )
    if len(data) == 0:
        raise TaskError(f"Task.{name} is empty. Give it at least one example.")


def build_model(task: Task, seed: int, device: torch.device) -> nn.Module:
    seed_all(seed)
    with blaming_the_task("Task.model()"):
        model = task.model()
    if not isinstance(model, nn.Module):
        raise TaskError(f"Task.model() returned {type(model).__name__}. Return an nn.Module.")
    trainable = [p for p in model.parameters() if p.requires_grad]
    if not trainable:
        raise TaskError("Task.model() returned a model with no trainable parameter.")
    if any(hasattr(p, "_sweepgrad_trained") for p in trainable):
        raise TaskError("Task.model() returned weights that another cell has trained. Build a new model on each call.")
    for parameter in trainable:
        parameter._sweepgrad_trained = True  # type: ignore[attr-defined]
    # A pretrained model arrives in eval mode. One in train mode keeps the parts that its author froze.
    return model.to(device) if model.training else model.to(device).train()
