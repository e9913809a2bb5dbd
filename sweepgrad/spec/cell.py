"""A cell: one point of the grid, validated and frozen."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from sweepgrad.errors import BadInput
from sweepgrad.spec import values
from sweepgrad.spec.values import choice, integer, optional, positive

BUILT_IN = ("text", "digits")


def _task(key: str, value: Any) -> str:
    return values.word(value) if values.word(value) in BUILT_IN else values.text(key, value)


def _arguments(key: str, value: Any) -> dict[str, Any]:
    arguments = values.mapping(key, value)
    for name, argument in arguments.items():
        try:
            json.dumps(argument, allow_nan=False)
        except (TypeError, ValueError):
            fix = "a sweep's folder keeps arguments as JSON. Quote it as text, and convert it in the task."
            raise values.refuse(f"{key}.{name}", argument, fix) from None
    return arguments


READERS: dict[str, values.Reader] = {
    "task": optional(_task),
    "task_args": _arguments,
    "script": optional(values.text, "false", "off"),
    "watch": optional(values.text, "false", "off"),
    "world_size": integer(1, 65536),
    "accum_steps": integer(1),
    "amp": choice("fp32", "bf16", "fp16", off="fp32", also={"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}),
    "clip": choice(
        "after_sync",
        "none",
        "each_micro",
        "each_micro_growing",
        "before_sync",
        "each_bucket",
        "before_unscale",
        off="none",
        hint=" The threshold is max_norm.",
    ),
    "max_norm": positive("To turn clipping off, use clip=none."),
    "sync": choice("last", "every", "never", off="never"),
    "loss_norm": choice("count", "mean_of_means", "undivided", "divided_twice"),
    "metrics": choice("gathered", "rank_local", "padded"),
    "effective_batch": integer(1),
    "micro_batch": optional(integer(1), "auto"),
    "steps": integer(1),
    "epochs": optional(integer(1)),
    "eval_every": lambda key, value: 0 if values.word(value) in values.OFF else integer(0)(key, value),
    "seed": integer(0, 2**32 - 1),
    "lr": optional(positive(or_zero=True), "auto"),
    "optimizer": choice("auto", "adamw", "adam", "sgd", also={"none": "auto"}),
    "schedule": choice("constant", "linear", "cosine", off="constant"),
    "warmup_steps": integer(0),
    "device": choice("auto", "cpu", "cuda", also={"gpu": "cuda"}),
    "probe": values.flag,
    "save_weights": values.flag,
}

# {name} in a script's command line. Other braces, such as a JSON argument's, are left alone.
PLACEHOLDER = re.compile(r"\{([A-Za-z_]\w*)\}")
PLACEHOLDERS = [key for key in READERS if key not in ("task", "task_args", "script", "watch", "probe", "save_weights")]


@dataclass(frozen=True)
class Cell:
    task: str | None
    task_args: dict[str, Any]
    script: str | None
    watch: str | None
    world_size: int
    accum_steps: int
    amp: str
    clip: str
    max_norm: float
    sync: str
    loss_norm: str
    metrics: str
    effective_batch: int
    micro_batch: int | None
    steps: int
    epochs: int | None
    eval_every: int
    seed: int
    lr: float | None
    optimizer: str
    schedule: str
    warmup_steps: int
    device: str
    probe: bool
    save_weights: bool

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> Cell:
        """Raises BadInput, naming the key, the value and the fix."""
        clean = values.read_all(READERS, config)
        for key in READERS:
            if key not in clean:
                raise BadInput(f"{key} was removed from the config. Give it a value instead: {key}=...")
        cell = cls(**clean)
        if cell.script is not None:
            cell.command()
            return replace(cell, task=None)
        if cell.task is None:
            raise BadInput("task=null leaves nothing to run: use text, digits or file.py, or set script=.")
        if cell.watch is not None:
            raise BadInput(f"watch={cell.watch} reads what a script prints, but no script= is set. Remove it.")
        return cell

    @property
    def pieces(self) -> int:
        """Micro-batches in one update, over all ranks."""
        return self.world_size * self.accum_steps

    @property
    def batch(self) -> int:
        """Examples in one full update. A pinned micro-batch makes it grow with the layout."""
        return self.micro_batch * self.pieces if self.micro_batch else self.effective_batch

    @property
    def largest_piece(self) -> int:
        return -(-self.batch // self.pieces)

    @property
    def placeholders(self) -> set[str]:
        return {name.lower() for name in PLACEHOLDER.findall(self.script or "")}

    def reference(self) -> Cell | None:
        """The run that the user trusts; None for a script whose arguments cannot be turned into that run."""
        if self.script is not None:
            cannot_undo = self.accum_steps > 1 and "accum_steps" not in self.placeholders
            if cannot_undo or not self.placeholders:
                return None
        return replace(
            self,
            world_size=1,
            accum_steps=1,
            amp="fp32",
            clip="none" if self.clip == "none" else "after_sync",
            sync="last",
            loss_norm="count",
            metrics="gathered",
            micro_batch=None,
        )

    def impossible(self) -> str | None:
        """Why this cell's update cannot be split, if it cannot."""
        layout = f"{self.pieces} pieces (world_size={self.world_size} x accum_steps={self.accum_steps})"
        if self.batch < self.pieces:
            return f"{self.batch} examples cannot fill {layout}. Raise effective_batch to {self.pieces} or more."
        if "micro_batch" in self.placeholders and self.batch % self.pieces:
            return (
                f"{{micro_batch}} is one number, and {self.batch} examples do not split evenly into {layout}. "
                f"Use an effective_batch that {self.pieces} divides."
            )
        return None

    def command(self) -> list[str]:
        """The script's arguments with their placeholders filled in, without a leading `python`."""
        settings = vars(self) | {"micro_batch": self.largest_piece}

        def fill(match: re.Match[str]) -> str:
            name = match[1].lower()
            if name not in PLACEHOLDERS:
                hint = values.suggestion(name, PLACEHOLDERS) or f" Use one of: {', '.join(PLACEHOLDERS)}."
                raise values.refuse("script", self.script, f"{match[0]} is not a placeholder.{hint}")
            if settings[name] is None:
                raise values.refuse("script", self.script, f"{match[0]} has no value. Set {name}=.")
            return str(settings[name])

        try:
            words = shlex.split(self.script or "")
        except ValueError as error:
            raise values.refuse("script", self.script, f"{error}. Quote it as you would in a shell.") from None
        if words and re.fullmatch(r"(.*/)?python[\d.]*", words[0]):
            words = words[2:] if words[1:2] == ["-u"] else words[1:]
        if not words or words == ["-m"]:
            raise values.refuse("script", self.script, "name a file, as in train.py, or a module, as in -m train.")
        return [PLACEHOLDER.sub(fill, word) for word in words]
