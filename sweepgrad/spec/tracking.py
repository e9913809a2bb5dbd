"""The keys under `wandb.`."""

from dataclasses import dataclass

from sweepgrad.spec.keys import key
from sweepgrad.spec.values import choice, optional, text


@dataclass(frozen=True)
class WandbKeys:
    mode: str = key(
        "auto",
        choice("auto", "online", "offline", "disabled", off="disabled"),
        "`auto` is online if you have a W&B key, and offline if not.",
    )
    project: str | None = key(None, optional(text), "Unset, `WANDB_PROJECT` or else `sweepgrad`.", text="list")
    entity: str | None = key(None, optional(text), "Unset, `WANDB_ENTITY` or else your default.")
