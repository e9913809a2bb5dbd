"""The keys that a script cannot see."""

from collections.abc import Collection, Sequence

from sweepgrad.spec.cell import KEYS, Cell
from sweepgrad.spec.values import show


def unreachable(cells: Sequence[Cell]) -> list[str]:
    """Of those that were set."""
    keys = (key for cell in cells for key in _out_of_reach(cell) if getattr(cell, key) != KEYS[key].default)
    return list(dict.fromkeys(keys))


def problems(cells: Sequence[Cell], spared: Collection[str] = ()) -> list[str]:
    """A sentence for each such key that is swept."""
    found = []
    for key in sorted({key for cell in cells for key in _out_of_reach(cell)} - set(spared)):
        if len(swept := dict.fromkeys(show(getattr(cell, key)) for cell in cells)) > 1:
            found.append(
                f"{key}={','.join(swept)} cannot reach the script, so those cells would all run the same thing. "
                f"{_fix(key)} Otherwise, do not sweep {key}."
            )
    return found


def _fix(key: str) -> str:
    if KEYS[key].script == "never":
        return "It is for tasks only, and +script_args.NAME= sets a flag of the script's."
    return f"Put {{{'micro_batch' if key == 'effective_batch' else key}}} into script=."


def _out_of_reach(cell: Cell) -> list[str]:
    if cell.script is None:
        return []
    reached = cell.placeholders | {"task"}
    if "micro_batch" in reached:
        reached.add("effective_batch")
    return [name for name, key in KEYS.items() if key.script != "directly" and name not in reached]
