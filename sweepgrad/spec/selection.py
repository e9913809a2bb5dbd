"""Keys that pick cells by their values: `baseline`, `exclude` and `pair`. Each is kept as one would type it."""

import re
from collections.abc import Mapping
from typing import Any

from sweepgrad.spec import values

QUOTED_OR_BRACKETED = r""""(?:\\.|[^"])*"|'(?:\\.|[^'])*'|\[[^\]]*\]|\([^)]*\)|\{[^}]*\}"""


def _split(text: str, at: str) -> list[str]:
    """Not inside quotes or brackets."""
    cuts = [found.span() for found in re.finditer(rf"{QUOTED_OR_BRACKETED}|({at})", text) if found[1]]
    edges = zip([0, *(end for _, end in cuts)], [*(start for start, _ in cuts), len(text)], strict=True)
    return [part for start, end in edges if (part := text[start:end].strip(" ,\n"))]


def _is_unset(value: Any) -> bool:
    return value in ([], {}) or values.word(value) in ("", *values.OFF)


def _items(value: Any) -> list[Any]:
    """A list, or text with `;` between its parts. On a command line, a list arrives as text too."""
    if isinstance(value, str):
        return _split(value, ";")
    return [part for item in value for part in _items(item)] if isinstance(value, list) else [value]


def combinations(key: str, value: Any) -> list[list[str]]:
    """For each combination, its KEY=VALUE words. A key may have several values, as in amp=bf16,fp16,world_size=1."""
    if _is_unset(value):
        return []
    found = []
    for item in _items(value):
        if isinstance(item, Mapping):
            lists = {
                name: entry if isinstance(entry, list) else [entry]
                for name, entry in values.leaves(item, dotted=True).items()
            }
            words = [f"{name}={','.join(map(values.as_override, entries))}" for name, entries in lists.items()]
        else:
            words = _split(str(item), r"[,\s]+(?=[\w+./@-]+\s*=)")
        if not words or not all(re.match(r"[\w+./@-]+\s*=\s*\S", word) for word in words):
            raise values.refuse(key, str(item), f"give keys with their values, as in {key}=world_size=1,lr=0.003.")
        found.append([re.sub(r"^\+*(.*?)\s*=\s*", r"\1=", word) for word in words])
    return found


def some_cells(key: str, value: Any) -> str | None:
    return ";".join(map(",".join, combinations(key, value))) or None


def one_cell(key: str, value: Any) -> str | None:
    """Its keys, or else its id."""
    if isinstance(value, str) and "=" not in value:
        return None if _is_unset(value) else values.text(key, value)
    return ",".join(word for words in combinations(key, value) for word in words) or None


def pairs(key: str, value: Any) -> list[list[str]]:
    """The sets of keys whose values advance together: `a,b`, `a+b`, `[a, b]`, `a,b;c,d` or `[[a, b], [c, d]]`."""
    if _is_unset(value):
        return []
    text = re.sub(r"""['"]""", "", str(value))
    between_sets = r";|\]\s*,\s*\["
    sets = re.split(f"{between_sets}|," if "+" in text else between_sets, text)
    found = [names for part in sets if (names := re.findall(r"[^\s,+\[\]]+", part))]
    if not found or isinstance(value, Mapping) or any(len(names) < 2 or "=" in "".join(names) for names in found):
        raise values.refuse(key, text, f"name two or more swept keys, as in {key}=world_size,lr.")
    return found


def paired(key: str, value: Any) -> str | None:
    return ";".join(map(",".join, pairs(key, value))) or None
