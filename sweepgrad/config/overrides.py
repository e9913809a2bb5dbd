"""Overrides as people type them, turned into the form that Hydra's grammar wants."""

import functools
from collections.abc import Iterable

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from sweepgrad import values
from sweepgrad.cell import READERS
from sweepgrad.errors import BadInput

WANDB: dict[str, values.Reader] = {
    "mode": values.choice("auto", "online", "offline", "disabled", off="disabled"),
    "project": values.text,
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
OPEN = ("task_args.", "hydra.launcher.additional_parameters.")  # Any name may follow these.
FREE_TEXT = ("script", "task", "watch", "wandb.project", "hydra.sweep.dir", "hydra.run.dir", "hydra.launcher.comment")
ONE_VALUE = (
    "hydra.sweep.dir",
    "hydra.run.dir",
    "hydra.launcher.partition",
    "hydra.launcher.exclude",
)  # Commas are text.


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
    if key in ONE_VALUE and is_bare:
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
        hint = values.suggestion(values.word(key), KEYS) or " `sweepgrad --help` lists the keys."
        raise BadInput(f"{line}: there is no key {key}.{hint}")
    return values.word(key)
