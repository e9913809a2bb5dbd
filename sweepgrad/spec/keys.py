"""How a key is declared: as one dataclass field that holds its default, its reader and its help.

Hydra's defaults, the checks on input, `--help` and the tables in docs/ are all made from these fields.
"""

import copy
import dataclasses
import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from sweepgrad.errors import BadInput
from sweepgrad.spec import values

T = TypeVar("T")


class Reference(enum.Enum):
    SAME = "the reference takes the cell's own value"


SAME = Reference.SAME


@dataclass(frozen=True)
class Key:
    """
    Attributes:
        read: turns the value as it was typed into its clean form, or raises BadInput.
        help: a few plain sentences. Backticks mark what one would type.
        reference: what the key is in a cell's reference: a value, a function of the cell's value, or SAME.
        script: how a script gets the value: through a {placeholder}, from sweepgrad directly, or not at all.
        text: the value is free text. With "one", a comma is part of it; with "list", a comma parts two values.
        title: the heading of its column in the terminal, if its name is too long.
        also_called: its names in other tools, so that a refusal can suggest this key.
    """

    default: Any
    read: values.Reader
    help: str
    reference: Any = SAME
    script: Literal["placeholder", "directly", "never"] = "placeholder"
    text: Literal["one", "list"] | None = None
    title: str | None = None
    also_called: tuple[str, ...] = ()

    @property
    def shown_default(self) -> str:
        return "none" if self.default in (None, [], {}) else values.show(self.default)

    @property
    def choices(self) -> tuple[str, ...]:
        return self.read.names if isinstance(self.read, values.Choice) else ()

    @property
    def faults(self) -> Mapping[str, str]:
        return self.read.faults if isinstance(self.read, values.Choice) else {}


def key(default: Any, read: values.Reader, help: str, **more: Any) -> Any:
    """A field of a dataclass of keys. `more` takes the other attributes of Key."""
    metadata = {"key": Key(default, read, help, **more)}
    return dataclasses.field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)


def cell_key(default: Any, read: values.Reader, help: str, *, reference: Any, **more: Any) -> Any:
    """A field of Cell. `reference` has no default: a reference that silently shared a new axis would hide its faults.

    Cells in folders from before the key existed get `default`, so it must be what those cells did.
    """
    return key(default, read, help, reference=reference, **more)


def group(keys: type) -> Any:
    """A field that holds another dataclass of keys, which are typed as `field.key`."""
    return dataclasses.field(default_factory=keys, metadata={"group": keys})


def keys_of(keys: Any) -> dict[str, Key]:
    """Every key of such a dataclass, under the name that one types."""
    found: dict[str, Key] = {}
    for field in dataclasses.fields(keys):
        if "group" in field.metadata:
            found |= {f"{field.name}.{name}": inner for name, inner in keys_of(field.metadata["group"]).items()}
        else:
            found[field.name] = field.metadata["key"]
    return found


def read_keys(keys: type[T], given: Mapping[str, Any], prefix: str = "") -> T:
    """Cleans each given value, fills in the defaults, and refuses a name that is no key."""
    fields = {field.name: field.metadata for field in dataclasses.fields(keys)}  # type: ignore[arg-type]
    clean = {}
    for name, value in given.items():
        typed = f"{prefix}{name}"
        if name not in fields:
            hint = values.suggestion(str(name), fields) or f" The keys are: {', '.join(fields)}."
            raise BadInput(f"{typed}={value}: there is no key {typed}.{hint}")
        if "group" in fields[name]:
            inner = fields[name]["group"]
            if value is not None and not isinstance(value, dict):  # `wandb=off` sets the first key, `wandb.mode`.
                value = {next(iter(keys_of(inner))): value}
            clean[name] = read_keys(inner, value or {}, f"{typed}.")
        else:
            clean[name] = fields[name]["key"].read(typed, value)
    return keys(**clean)


def overrides(keys: Any, prefix: str = "") -> list[str]:
    """What one would type to get these values: KEY=VALUE for each that is not at its default."""
    lines = []
    for name, declared in keys_of(type(keys)).items():
        value = getattr(keys, name)
        if isinstance(value, dict):
            lines += [f"+{prefix}{name}.{inner}={values.as_override(item)}" for inner, item in value.items()]
        elif value != declared.default:
            lines.append(f"{prefix}{name}={values.as_override(value)}")
    return lines
