"""Which cells of two sweeps are the same but for what was changed. Ids are of no use: they change with the code."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from typing import Any

from sweepgrad.results import CellResult, SweepResult, unique
from sweepgrad.spec.cell import KEYS
from sweepgrad.spec.values import leaves, show

SEVERITY = {"equivalent": 0, "inconclusive": 1, "differs": 2, "failed": 3}  # from the best verdict to the worst
# A cell's config holds what was used for these only once it has run, and only if its release noted that.
RESOLVED = ("device", "optimizer", "lr", "weight_decay", "steps")


@dataclass(frozen=True)
class Pair:
    label: str
    keys: dict[str, Any]
    old: CellResult
    new: CellResult

    @property
    def is_judged(self) -> bool:
        return self.old.verdict in SEVERITY and self.new.verdict in SEVERITY

    @property
    def got_worse(self) -> bool:
        """Also if it has a new cause, or was equivalent and now has no verdict."""
        if not self.is_judged:
            return self.old.verdict == "equivalent" or self.new.verdict == "failed"
        before, after = (SEVERITY[str(cell.verdict)] for cell in (self.old, self.new))
        return after > before or (after == before and not _causes(self.new) <= _causes(self.old))


@dataclass(frozen=True)
class Matched:
    old: SweepResult
    new: SweepResult
    keys: list[str]  # Cells are matched by these: all that vary in either sweep.
    pairs: list[Pair]
    references: list[Pair]  # those that the sweeps added
    only_old: list[CellResult]
    only_new: list[CellResult]

    @property
    def judged(self) -> list[Pair]:
        return [pair for pair in self.pairs if pair.is_judged]

    @property
    def worse(self) -> list[Pair]:
        return [pair for pair in self.references + self.pairs if pair.got_worse]


def match(old: SweepResult, new: SweepResult) -> Matched:
    keys = list(dict.fromkeys(_axes(old, new) + _axes(new, old)))
    one, other = (_by_settings(results, unique(results.cells), keys) for results in (old, new))
    added = [_by_settings(results, _added_references(results), keys) for results in (old, new)]
    return Matched(
        old,
        new,
        keys,
        _pairs(one, other, are_references=False),
        _pairs(added[0], added[1], are_references=True),
        [cell for place, (_, cell) in one.items() if place not in other],
        [cell for place, (_, cell) in other.items() if place not in one],
    )


def settings_changed(matched: Matched) -> dict[str, tuple[list[Any], list[Any]]]:
    """For each setting, its values in A and in B where matched cells differ in it. With no match, in all cells."""
    old = _settings(matched.old, [pair.old for pair in matched.pairs] or matched.old.cells)
    new = _settings(matched.new, [pair.new for pair in matched.pairs] or matched.new.cells)
    found = {}
    for name in dict.fromkeys(name for own in old + new for name in own):
        if any(f"{name}.".startswith(f"{key}.") for key in matched.keys):
            continue
        before, after = (
            _where_they_differ(old, new, name) if matched.pairs else (_values(old, name), _values(new, name))
        )
        if before != after and not _is_left_open(matched, name, before, after):
            found[name] = (before, after)
    return found


def _where_they_differ(old: list[dict[str, Any]], new: list[dict[str, Any]], name: str) -> tuple[list[Any], list[Any]]:
    differing = [both for both in zip(old, new, strict=True) if len(_values(both, name)) > 1]
    return _values([one for one, _ in differing], name), _values([other for _, other in differing], name)


def _is_left_open(matched: Matched, name: str, before: list[Any], after: list[Any]) -> bool:
    """Neither sweep set the key, and one has not noted what was used for it."""
    if name not in RESOLVED or [KEYS[name].default] not in (before, after):
        return False
    return not any(f" {name}=" in cell.command for cell in matched.old.cells + matched.new.cells)


def _axes(results: SweepResult, other: SweepResult) -> list[str]:
    """A config group's option is known only where it varies. If that is in one sweep, what it has set tells instead."""
    known = [key for key in results.varying if key.partition(".")[0] in KEYS or key in other.varying]
    if known == results.varying:
        return known
    settings = _settings(results, results.cells)
    names = dict.fromkeys(name for own in settings for name in own if name != "micro_batch")  # That is derived.
    return known + [name for name in names if len(_values(settings, name)) > 1]


Settings = dict[tuple[str, int], tuple[dict[str, Any], CellResult]]


def _by_settings(results: SweepResult, cells: list[CellResult], keys: list[str]) -> Settings:
    found: Settings = {}
    seen = Counter[str]()  # Cells that differ in a hidden secret look the same.
    for cell, settings in zip(cells, _settings(results, cells), strict=True):
        own = {key: cell.keys[key] if key in cell.keys else _value(cell, settings, key) for key in keys}
        seen[text := repr(list(map(_text, own.values())))] += 1
        found[text, seen[text]] = (own, cell)
    return found


def _pairs(one: Settings, other: Settings, are_references: bool) -> list[Pair]:
    def label(keys: dict[str, Any], cell: CellResult) -> str:
        return cell.label if are_references or not keys else " ".join(f"{k}={show(v)}" for k, v in keys.items())

    return [Pair(label(*other[at]), other[at][0], one[at][1], other[at][1]) for at in other if at in one]


def _settings(results: SweepResult, cells: list[CellResult]) -> list[dict[str, Any]]:
    """Flat, and with the keys that did not exist yet. A cell that has not run takes what the others resolved."""
    ran: dict[str, Any] = next((cell.config for cell in results.cells if _has_run(cell)), {})
    resolved = {name: ran[name] for name in RESOLVED if name in ran and name not in results.varying}
    defaults = {name: key.default for name, key in KEYS.items()}
    flat = (leaves(defaults | cell.config | ({} if _has_run(cell) else resolved)) for cell in cells)
    return [{name: value for name, value in own.items() if value != {}} for own in flat]


def _value(cell: CellResult, settings: dict[str, Any], key: str) -> Any:
    """An axis may also be an argument that is a whole dict."""
    is_a_dict = any(name.startswith(f"{key}.") for name in settings)
    return reduce(getitem, key.split("."), cell.config) if is_a_dict else settings.get(key)


def _values(settings: Iterable[dict[str, Any]], name: str) -> list[Any]:
    return list({_text(own.get(name)): own.get(name) for own in settings}.values())


def _text(value: Any) -> str:
    """The same for 1 and 1.0."""
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)


def _has_run(cell: CellResult) -> bool:
    return cell.examples_seen is not None


def _causes(cell: CellResult) -> set[str]:
    return {cause.id for cause in cell.causes}


def _added_references(results: SweepResult) -> list[CellResult]:
    asked = {cell.id for cell in results.cells}
    return [cell for cell in results.references if cell.id not in asked]
