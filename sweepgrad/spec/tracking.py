"""The keys under `wandb.`."""

import re
from dataclasses import dataclass
from typing import Any

from sweepgrad.spec.keys import key
from sweepgrad.spec.values import choice, flag, optional, refuse, text

LONGEST_TAG, LONGEST_GROUP = 64, 128  # W&B's limits. Offline runs break them unnoticed, and then cannot be synced.
TAG = re.compile(r"""\s*(?:(["'])((?:\\.|(?!\1).)*)\1|([^,]*?))\s*(?:,|\Z)""", re.DOTALL)


def read_tags(key: str, value: Any) -> list[str]:
    """From a list, or from text such as `a,b` or `[a,"b, c"]`."""
    if value is None or value is False or (isinstance(value, str) and value.strip().lower() in ("none", "null")):
        return []
    if not isinstance(value, list | tuple):
        typed = re.sub(r"^\[(.*)\]$", r"\1", text(key, value), flags=re.DOTALL) if str(value).strip() else ""
        value = [re.sub(r"""\\(["'])""", r"\1", quoted) + bare for _, quoted, bare in TAG.findall(typed)]
    return list(dict.fromkeys(_short_text(key, tag, LONGEST_TAG, "a tag") for tag in value if str(tag).strip()))


def read_group(key: str, value: Any) -> str:
    return _short_text(key, value, LONGEST_GROUP, "a group's name")


def read_text(key: str, value: Any) -> str:
    if re.search("[\ud800-\udfff]", clean := text(key, value)):
        raise refuse(key, ascii(value), "W&B takes only UTF-8. Type it again in that encoding.")
    return clean


def _short_text(key: str, value: Any, longest: int, what: str) -> str:
    if len(clean := read_text(key, value)) > longest:
        raise refuse(key, value, f"W&B takes {longest} characters in {what}, and this has {len(clean)}. Shorten it.")
    return clean


@dataclass(frozen=True)
class WandbKeys:
    mode: str = key(
        "auto",
        choice("auto", "online", "offline", "disabled", off="disabled"),
        "`auto` is online if you have a W&B key, and offline if not.",
    )
    project: str | None = key(None, optional(text), "Unset, `WANDB_PROJECT` or else `sweepgrad`.", text="list")
    entity: str | None = key(None, optional(text), "Unset, `WANDB_ENTITY` or else your default.")
    group: str | None = key(
        None, optional(read_group), "The runs' group. Unset, `WANDB_RUN_GROUP` or else one for this sweep.", text="one"
    )
    tags: list[str] = key([], read_tags, "For every run, as in `wandb.tags=lora,v2`. Unset, `WANDB_TAGS`.", text="one")
    notes: str | None = key(None, optional(read_text), "For every run. Unset, `WANDB_NOTES`.", text="one")
    system_metrics: bool = key(False, flag, "`true` logs each rank's use of CPU, memory and GPU every 5 seconds.")
