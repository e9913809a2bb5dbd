"""Overrides as people type them, turned into the form that Hydra's grammar wants."""

import functools
from collections.abc import Iterable

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from sweepgrad.errors import BadInput
from sweepgrad.spec import values
from sweepgrad.spec.cell import READERS

WANDB: dict[str, values.Reader] = {
    "mode": values.choice("auto", "online", "offline", "disabled", off="disabled"),
    "project": values.optional(values.text),
    "entity": values.optional(values.text),
}
OPTIONS: dict[str, values.Reader] = {
    "strict": values.flag,
    "dry_run": values.flag,
    "detach": values.flag,
    "hang_timeout_s": values.positive(),
    "checkpoint_every_s": values.positive(or_zero=True),
    "wandb": lambda key, value: values.read_all(WANDB, values.mapping(key, value), "wandb."),
}
KEYS = [*READERS, *OPTIONS, *(f"wandb.{key}" for key in WANDB), "experiment"]
COMMANDS = ("audit", "status", "cancel", "report", "sync")
OPEN = ("task_args.", "hydra.launcher.additional_parameters.")  # Any name may follow these.
FREE_TEXT = ("script", "task", "watch", "wandb.project")
SLURM_TEXT = ("partition", "account", "qos", "constraint", "exclude", "comment", "gpu_type")
# Commas are text here, and so is what looks like a number.
ONE_VALUE = ("hydra.sweep.dir", "hydra.run.dir", *(f"hydra.launcher.{key}" for key in SLURM_TEXT))
OTHER_NAMES = {  # what other tools call our keys
    **dict.fromkeys(("batch_size", "batch", "global_batch_size"), "effective_batch"),
    **dict.fromkeys(("gpus", "devices", "nproc_per_node", "num_processes", "ranks"), "world_size"),
    **dict.fromkeys(("gradient_accumulation_steps", "accumulate_grad_batches", "grad_accum"), "accum_steps"),
    **dict.fromkeys(("precision", "mixed_precision", "dtype", "fp16", "bf16"), "amp"),
    **dict.fromkeys(("max_grad_norm", "grad_clip", "gradient_clip_val"), "max_norm"),
    "per_device_train_batch_size": "micro_batch",
    "learning_rate": "lr",
}


@functools.cache
def _default_parser() -> OverridesParser:
    return OverridesParser.create()


def parse(lines: Iterable[str], parser: OverridesParser | None = None) -> list[Override]:
    return [_parse(line.strip(), parser or _default_parser()) for line in lines]


def _parse(line: str, parser: OverridesParser) -> Override:
    typed, equals, value = line.partition("=")
    key = _clean_key(typed.lstrip("+~"), line)
    if line.startswith("~"):
        raise BadInput(f"{line}: keys cannot be removed. Give it a value instead, such as {key}=null.")
    if not equals:
        raise BadInput(f"{line} has no value. Write {key}=VALUE, with no space around the =.")
    if key in ("experiment", "hydra/launcher"):
        value = value.lower().removesuffix(".yaml") if key == "hydra/launcher" else value.removesuffix(".yaml")
    prefix = "++" if key.startswith(OPEN) else "" if key in KEYS else typed[: len(typed) - len(typed.lstrip("+"))]
    is_bare = value[:1] not in ("'", '"')
    if is_bare and (key in ONE_VALUE or (key.startswith(OPEN[1]) and value.lower() not in ("true", "false", "null"))):
        value = values.quoted(value)
    try:
        return parser.parse_overrides([f"{prefix}{key}={value}"])[0]
    except HydraException as error:
        if key in FREE_TEXT and is_bare and "${" not in value:  # The shell has eaten the quotes.
            return parser.parse_overrides([f"{key}={values.quoted(value)}"])[0]
        reason = str(error).splitlines()[0]
        raise BadInput(
            f"{line} cannot be read ({reason}). Write a list as a,b,c and quote text: '{key}=\"a b\"'."
        ) from None


def _clean_key(key: str, line: str) -> str:
    for start in OPEN:
        if key.lower().startswith(start):
            return start + key[len(start) :]
    if key.lower() == "hydra.launcher":
        return "hydra/launcher"
    if key.lower().startswith(("hydra.", "hydra/")):
        return key.lower()
    if values.word(key) not in KEYS:
        meant = OTHER_NAMES.get(values.word(key), values.word(key))
        hint = values.suggestion(meant, KEYS if "=" in line else [*KEYS, *COMMANDS])
        hint = hint or " `sweepgrad --help` lists the keys."
        raise BadInput(f"{line}: there is no key {key}.{hint}")
    return values.word(key)
