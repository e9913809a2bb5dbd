"""Writes the docs' tables of keys, causes and result fields from their declarations: `./run docs`.

Each stands in a page between `<!-- generated: NAME -->` and `<!-- end -->`. A test fails when one is out of date.
"""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from sweepgrad.diagnosis.causes import CAUSES
from sweepgrad.results import FIELDS
from sweepgrad.spec.cell import KEYS
from sweepgrad.spec.keys import SAME, Key, keys_of
from sweepgrad.spec.launchers import LocalKeys, SlurmKeys
from sweepgrad.spec.request import Options
from sweepgrad.spec.values import show

BLOCK = re.compile(r"(<!-- generated: ([a-z ]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def table(titles: list[str], rows: Iterable[list[str]]) -> str:
    lines = [" | ".join(["", *(text.replace("|", "\\|") for text in row), ""]).strip() for row in [titles, *rows]]
    return "\n".join([lines[0], "|---" * len(titles) + "|", *lines[1:]])


def values(key: Key) -> str:
    sound = ", ".join(f"`{choice}`" for choice in key.choices if choice not in key.faults)
    return f"{sound}, or a fault" if key.faults else sound or key.shown_default


def in_the_reference(key: Key) -> str:
    if key.reference is SAME:
        return ""
    if callable(key.reference):
        return " or ".join(dict.fromkeys(f"`{key.reference(choice)}`" for choice in key.choices))
    return "none" if key.reference is None else f"`{show(key.reference)}`"


def keys(declared: Mapping[str, Key]) -> str:
    rows = ([f"`{name}`", values(key), key.help] for name, key in declared.items())
    return table(["key", "default first", "meaning"], rows)


TABLES = {
    "keys of a cell": table(
        ["key", "default first", "in the reference", "meaning"],
        ([f"`{name}`", values(key), in_the_reference(key), key.help] for name, key in KEYS.items()),
    ),
    "faults": table(
        ["value", "what it does"],
        ([f"`{name}={fault}`", does] for name, key in KEYS.items() for fault, does in key.faults.items()),
    ),
    "keys of a sweep": keys(keys_of(Options) | {f"hydra.launcher.{n}": key for n, key in keys_of(LocalKeys).items()}),
    "slurm keys": keys(keys_of(SlurmKeys)),
    "causes": table(
        ["cause", "check", "symptom", "what was measured", "usual fix"],
        (
            [
                f"`{c.id}`{' (recipe)' if c.kind == 'recipe' else ''}",
                c.check,
                c.symptom,
                " ".join(c.meaning.split()),
                c.fix,
            ]
            for c in CAUSES
        ),
    ),
    "result fields": table(["field", "meaning"], ([f"`{name}`", field.help] for name, field in FIELDS.items())),
}


def filled(page: str) -> str:
    return BLOCK.sub(lambda block: f"{block[1]}\n{TABLES[block[2]]}\n\n{block[3]}", page)


if __name__ == "__main__":
    for path in Path(__file__).parent.glob("*.md"):
        path.write_text(filled(path.read_text(encoding="utf-8")), encoding="utf-8")
