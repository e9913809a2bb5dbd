"""Hear what a script gives to wandb, TensorBoard, MLflow, the Trainer or Lightning. None of them is imported."""

import contextlib
import numbers
import os
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from sweepgrad.measure.importing import when_imported
from sweepgrad.measure.patching import wrap
from sweepgrad.runtime.modes import past_the_modes
from sweepgrad.runtime.shards import local

Call = Callable[..., Any]
LIGHTNING = "trainer.connectors.logger_connector.logger_connector"
UPLOADS = ("save", "log_artifact", "log_model")
DEEPEST = 4  # dicts within a config


class Loggers:
    def __init__(self, on_log: Callable[[dict[str, float]], None], on_total: Callable[[int], None]) -> None:
        """`on_total` gets the number of updates that the script means to make, if a framework knows it."""
        self.on_log, self.on_total = on_log, on_total
        self._configs: list[Callable[[], Mapping[str, Any]]] = []
        self._config: dict[str, Any] = {}
        self.dropped_an_upload = False
        self._folders: list[str] = []  # of TensorBoard's writers
        self._inside = threading.local()
        when_imported("wandb", lambda wandb: wrap(wandb, "init", lambda *a, **k: self._start_a_run(wandb, *a, **k)))
        for name in ("torch.utils.tensorboard.writer", "tensorboardX.writer"):
            when_imported(name, self._of_tensorboard)
        when_imported("mlflow.tracking.client", self._of_mlflow)
        when_imported("transformers.trainer_callback", self._of_the_trainer)
        for name in ("lightning.pytorch", "pytorch_lightning"):
            when_imported(f"{name}.{LIGHTNING}", self._of_lightning)
        for name in ("lightning.fabric.fabric", "lightning_fabric.fabric"):
            when_imported(name, lambda module: self._hear(module.Fabric, "log_dict", lambda _, metrics, **k: metrics))

    def config(self) -> dict[str, Any]:
        """As it stands, since a script may add to it at any time."""
        found = dict(self._config)
        for read in self._configs:
            found |= read()
        return dict(_as_json(found, DEEPEST))

    def _hear(self, owner: Any, method: str, logged: Call) -> None:
        """`logged` takes the method's arguments, and gives the values by name."""

        def around(original: Call, *args: Any, **kwargs: Any) -> Any:
            if getattr(self._inside, "a_logger", False):  # A framework hands its numbers on, under other names.
                return original(*args, **kwargs)
            self._inside.a_logger = True
            try:
                result = original(*args, **kwargs)
            finally:
                self._inside.a_logger = False
            try:
                found = _numbers_in(logged(*args[: logged.__code__.co_argcount], **kwargs))
            except Exception:  # Another release of the library must not end the user's run.
                traceback.print_exc()
                return result
            if found:
                self.on_log(found)
            return result

        wrap(owner, method, around)

    def _start_a_run(self, wandb: Any, init: Call, *args: Any, **kwargs: Any) -> Any:
        run = init(*args, **kwargs | {"mode": "disabled"})  # The cell has a run of its own.
        # A run that is switched off has no folder and no step, and scripts use both.
        run._settings.root_dir = os.path.abspath(kwargs.get("dir") or os.environ.get("WANDB_DIR") or ".")
        type(run).dir = property(_made_folder)
        type(run).step = property(lambda own: own._step)

        def logged(data: Any = None, step: int | None = None, commit: bool | None = None, **_: Any) -> Any:
            run._step = max(run._step, step or 0) + (step is None if commit is None else commit)
            return data

        for owner in (run, wandb):
            self._hear(owner, "log", logged)
            for upload in UPLOADS:
                if hasattr(owner, upload):
                    self._hear(owner, upload, lambda **_: setattr(self, "dropped_an_upload", True))
        self._hear(type(run.summary), "__setitem__", lambda _, key, value: {key: value})
        self._hear(type(run.summary), "update", lambda _, d=None, **more: d or more)
        self._configs.append(lambda: dict(run.config))
        return run

    def _of_tensorboard(self, module: ModuleType) -> None:
        def hyperparameters(_: Any, hparam_dict: Any, metric_dict: Any, **others: Any) -> Any:
            self._config |= hparam_dict
            return metric_dict

        def made(own: Any, **others: Any) -> None:
            self._folders.append(_folder_of(own))

        def named(own: Any, tag: str) -> str:
            """Writers for runs/train and runs/val use the same tags."""
            several = len(set(self._folders)) > 1
            return vars(own).setdefault("_sweepgrad_prefix", f"{Path(_folder_of(own)).name}/" * several) + tag

        def scalars(own: Any, main_tag: str, tag_scalar_dict: Any, **others: Any) -> Any:
            return {named(own, f"{main_tag}/{tag}"): value for tag, value in tag_scalar_dict.items()}

        writer = module.SummaryWriter
        self._hear(writer, "__init__", made)
        self._hear(writer, "add_scalar", lambda own, tag, scalar_value, **k: {named(own, tag): scalar_value})
        self._hear(writer, "add_scalars", scalars)
        self._hear(writer, "add_hparams", hyperparameters)

    def _of_mlflow(self, module: ModuleType) -> None:
        def batch(_: Any, run_id: str, metrics: Any = (), params: Any = (), **others: Any) -> Any:
            self._config |= {param.key: param.value for param in params}
            return {metric.key: metric.value for metric in metrics}

        client = module.MlflowClient
        self._hear(client, "log_metric", lambda _, run_id, key, value, **k: {key: value})
        self._hear(client, "log_param", lambda _, run_id, key, value, **k: self._config.update({key: value}))
        self._hear(client, "log_batch", batch)

    def _of_the_trainer(self, module: ModuleType) -> None:
        def begin(_: Any, args: Any, state: Any, **others: Any) -> None:
            self._config |= args.to_dict()
            self.on_total(state.max_steps)

        self._hear(module.CallbackHandler, "on_train_begin", begin)
        self._hear(module.CallbackHandler, "on_log", lambda _, args, state, control, logs, **k: logs)

    def _of_lightning(self, module: ModuleType) -> None:
        def logged(connector: Any, metrics: Any, **others: Any) -> Any:
            trainer = connector.trainer
            self._config |= trainer.lightning_module.hparams
            each_epoch = -(-trainer.num_training_batches // trainer.accumulate_grad_batches)
            ends = [trainer.max_steps, each_epoch * (trainer.max_epochs or 0)]
            if known := [int(end) for end in ends if 0 < end < float("inf")]:
                self.on_total(min(known))
            return None if trainer.sanity_checking else metrics

        self._hear(module._LoggerConnector, "log_metrics", logged)


def _folder_of(writer: Any) -> str:
    """torch and tensorboardX spell it differently."""
    return str(getattr(writer, "log_dir", None) or writer.logdir)


def _made_folder(run: Any) -> str:
    os.makedirs(folder := run._settings.files_dir, exist_ok=True)
    return str(folder)


@past_the_modes
def _numbers_in(logged: Any) -> dict[str, float]:
    """Images, tables and text are left out."""
    return dict(_leaves(logged, "")) if isinstance(logged, Mapping) else {}


def _leaves(logged: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, float]]:
    for name, value in logged.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{name}.")
        elif isinstance(value, numbers.Real):
            yield f"{prefix}{name}", float(value)
        elif hasattr(value, "item") and hasattr(value, "shape"):
            with contextlib.suppress(RuntimeError, TypeError, ValueError):  # It is not one number.
                yield f"{prefix}{name}", float(local(value).item())


def _as_json(value: Any, depth: int) -> Any:
    if isinstance(value, Mapping) and depth:
        return {str(name): _as_json(item, depth - 1) for name, item in value.items() if name != "_wandb"}
    if isinstance(value, list | tuple) and depth:
        return [_as_json(item, depth - 1) for item in value]
    return value if isinstance(value, str | int | float | None) else str(value)
