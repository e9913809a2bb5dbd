"""sweep.json: the cells of a sweep, frozen when they were submitted."""

from __future__ import annotations

import re
import shlex
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from sweepgrad.folder.files import Json
from sweepgrad.secrets.hidden import FROM_ENVIRONMENT, Secrets, secret_variables, strings
from sweepgrad.spec.cell import LAYOUT_KEYS, OF_A_TRAINING, Cell
from sweepgrad.spec.request import FREE_TEXT, free_text
from sweepgrad.spec.values import show

FORMAT = 3  # Earlier folders are read as they are, with the verdicts that they hold.


@dataclass(frozen=True)
class Entry:
    """A cell as it was submitted."""

    settings: Cell
    source: str  # the fingerprint of its task or script
    reference: str | None  # the id of its reference: its own if it is one, and None for a script without a twin
    skipped: str | None  # why it cannot run
    command: str  # runs this cell alone
    import_path: list[str] = field(default_factory=list)  # more folders that its task may import from
    brief: bool = False  # as in Request
    trusted: bool = False  # It is the command that a script is held against.
    audit: str | None = None  # the id of the cell whose verdict it takes, if it is plain

    @property
    def judged_by(self) -> str | None:
        """The other cell that its verdict waits for."""
        return self.audit or self.reference

    @classmethod
    def from_json(cls, stored: Json) -> Entry:
        typed: Json = {"settings": Cell.restore(stored["settings"])}
        return cls(**stored | typed)

    def to_json(self) -> Json:
        return vars(self) | {"settings": vars(self.settings)}


@dataclass(frozen=True)
class Plan:
    name: str
    nonce: str  # a random id, which keeps this sweep's W&B runs and Slurm jobs apart from all others
    command: str
    cells: list[str]  # the ids that were asked for, in grid order
    varying: list[str]  # config groups and keys that differ between them; `task_args.NAME` for an argument
    entries: dict[str, Entry]  # by id. Those of earlier grids in this folder stay, since their jobs may still run.
    wandb: Json  # mode, project, entity
    format: int = FORMAT
    environment: dict[str, str] | None = None  # as in Request. Folders from before it was noted have None.
    best_by: str | None = None  # the key, as it was typed
    baseline: str | None = None  # likewise
    question: str | None = None
    see_also: str | None = None
    groups: dict[str, Json] = field(default_factory=dict)  # by id: the option of each config group that is swept
    is_audit: bool = False  # as in Request
    grows: bool = False  # More cells are to come, as Optuna draws them.

    @classmethod
    def from_json(cls, stored: Json) -> Plan:
        typed: Json = {"entries": {cell: Entry.from_json(entry) for cell, entry in stored["entries"].items()}}
        return cls(**stored | typed)

    def to_json(self) -> Json:
        own = {name: getattr(self, name) for name in self.__dataclass_fields__}
        return own | {"entries": {cell: entry.to_json() for cell, entry in self.entries.items()}}

    @property
    def is_a_search(self) -> bool:
        """What is said of a cell then rests on the others."""
        return bool("seed" in self.varying or self.best_by or self.baseline)

    @cached_property
    def references(self) -> list[str]:
        wanted = (self.entries[cell] for cell in self.cells if not self.entries[cell].skipped)
        return list(dict.fromkeys(entry.reference for entry in wanted if entry.reference))

    @cached_property
    def all_cells(self) -> list[str]:
        """The references and the cells of this grid, once each."""
        return list(dict.fromkeys(self.references + self.cells))

    @cached_property
    def audits(self) -> list[str]:
        """The short runs that plain cells take their verdicts from, and the references of those."""
        own = [audit for cell in self.cells if (audit := self.entries[cell].audit)]
        twins = (twin for audit in own if (twin := self.entries[audit].reference))
        return list(dict.fromkeys([*twins, *own]))

    @cached_property
    def runnable(self) -> list[str]:
        return [cell for cell in dict.fromkeys(self.audits + self.all_cells) if not self.entries[cell].skipped]

    @cached_property
    def asked(self) -> set[str]:
        """`cells`, to look ids up in. A reference that is not among them was added by the sweep."""
        return set(self.cells)

    @cached_property
    def _keys_that_part_references(self) -> list[str]:
        references = self.references
        return [
            key
            for key in self.varying
            if any(self.value(cell, key) != self.value(references[0], key) for cell in references)
        ]

    def value(self, cell: str, key: str) -> Any:
        """Also the option of a group that is swept. Secrets are not hidden."""
        options = self.groups.get(cell, {})
        return options[key] if key in options else self.entries[cell].settings.value(key)

    @cached_property
    def secrets(self) -> Secrets:
        """Only ranks may use `entries` and `command` as they are. What people see passes through this."""
        entries = self.entries.values()
        launchers = dict.fromkeys(entry.command.partition(" hydra/launcher=")[2] for entry in entries)
        return Secrets(self.variables, free_text(entry.settings for entry in entries), [*launchers, self.command])

    @cached_property
    def variables(self) -> dict[str, str]:
        """`environment`. Where it was not noted, it is what the cells have in the place of the command's ${oc.env}."""
        if self.environment is not None:
            return self.environment
        read: dict[str, str] = {}
        for word in filter(FROM_ENVIRONMENT.search, shlex.split(self.command)):
            key, _, typed = word.lstrip("+").partition("=")
            parts = FROM_ENVIRONMENT.split(re.sub(r"""^(["'])(.*)\1$""", r"\2", typed).replace('\\"', '"'))
            pattern = re.compile("(.+?)".join(map(re.escape, parts[::2])), re.DOTALL)
            for settings in free_text(self.entries[cell].settings for cell in self.cells):
                for name in key.split("."):
                    settings = settings.get(name, {}) if isinstance(settings, dict) else {}
                for match in filter(None, map(pattern.fullmatch, strings(settings))):
                    read |= dict(zip(parts[1::2], match.groups(), strict=True))
        return secret_variables(read)

    def shown(self, cell: str, key: str) -> Any:
        """The cell's value for a key, with its secrets hidden."""
        value = self.entries[cell].settings.value(key)
        return self.secrets.hide(value, key) if key.startswith(FREE_TEXT) else value

    def keys(self, cell: str) -> Json:
        """The cell's value for each key that varies, and its option of each group that does."""
        options = self.groups.get(cell, {})
        return {key: options[key] if key in options else self.shown(cell, key) for key in self.varying}

    def label(self, cell: str) -> str:
        if self.entries[cell].trusted and len(self.references) == 1:
            return "the other command"
        keys = self.keys(cell) or {key: self.shown(cell, key) for key in LAYOUT_KEYS}
        if cell in self.audits:
            own = (f"{key}={show(value)}" for key, value in keys.items() if key not in OF_A_TRAINING)
            is_an_audit = any(self.entries[other].audit == cell for other in self.cells)
            return " ".join(["audit" if is_an_audit else "reference", *own])
        if self.entries[cell].reference == cell and cell not in self.asked:
            return " ".join(["reference", *(f"{key}={show(keys[key])}" for key in self._keys_that_part_references)])
        return " ".join(f"{key}={show(value)}" for key, value in keys.items())
