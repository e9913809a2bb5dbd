"""Which cells of two sweeps are the same but for what was changed. Ids are of no use: they change with the code."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from sweepgrad.report.findings import unique
from sweepgrad.results import CellResult, Results
from sweepgrad.spec.cell import KEYS
from sweepgrad.spec.values import show

RANKS = {"equivalent": 0, "inconclusive": 1, "differs": 2, "failed": 3}  # from the best verdict to the worst
RESOLVED = ("device", "optimizer", "lr", "steps")  # A cell's config holds what was used only once the cell has run.


@dataclass(frozen=True)
class Pair:
    label: str
    keys: dict[str, Any]
    old: CellResult
    new: CellResult

    @property
    def is_judged(self) -> bool:
        return self.old.verdict in RANKS and self.new.verdict in RANKS

    @property
    def got_worse(self) -> bool:
        """Also if it has a new cause, or was equivalent and now has no verdict."""
        if not self.is_judged:
            return self.old.verdict == "equivalent" or self.new.verdict == "failed"
        before, after = (RANKS[str(cell.verdict)] for cell in (self.old, self.new))
        return after > before or (after == before and not _causes(self.new) <= _causes(self.old))


@dataclass(frozen=True)
class Matched:
    old: Results
    new: Results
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


def match(old: Results, new: Results) -> Matched:
    def can_tell(key: str) -> bool:
        """Which config a group stood at is known only where it varied. The arguments that it set tell instead."""
        return key.partition(".")[0] in KEYS or (key in old.varying and key in new.varying)

    keys = [key for key in dict.fromkeys(old.varying + new.varying) if can_tell(key)]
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
    """For each setting that the matched cells do not share, its values in either sweep. With no match, of all cells."""
    sides = [[pair.old for pair in matched.pairs], [pair.new for pair in matched.pairs]]
    sweeps = [matched.old, matched.new]
    if not matched.pairs:
        sides = [sweep.cells for sweep in sweeps]
    old, new = (_settings(sweep, cells) for sweep, cells in zip(sweeps, sides, strict=True))
    names = [name for name in dict.fromkeys(name for own in old + new for name in own) if name not in matched.keys]
    found = {name: (_values(old, name), _values(new, name)) for name in names}
    if not all(any(map(_has_run, sweep.cells)) for sweep in sweeps):  # What was left open in one may have been alike.
        found = {n: both for n, both in found.items() if n not in RESOLVED or [KEYS[n].default] not in both}
    return {name: both for name, both in found.items() if sorted(map(_text, both[0])) != sorted(map(_text, both[1]))}


Settings = dict[tuple[str, int], tuple[dict[str, Any], CellResult]]


def _by_settings(results: Results, cells: list[CellResult], keys: list[str]) -> Settings:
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


def _settings(results: Results, cells: list[CellResult]) -> list[dict[str, Any]]:
    """Flat, and with the keys that did not exist yet. A cell that has not run takes what the others resolved."""
    ran: dict[str, Any] = next((cell.config for cell in results.cells if _has_run(cell)), {})
    resolved = {name: ran[name] for name in RESOLVED if name in ran and name not in results.varying}
    defaults = {name: key.default for name, key in KEYS.items()}
    return [_flat(defaults | cell.config | ({} if _has_run(cell) else resolved)) for cell in cells]


def _flat(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        flat |= _flat(value, f"{prefix}{name}.") if isinstance(value, dict) else {f"{prefix}{name}": value}
    return flat


def _value(cell: CellResult, settings: dict[str, Any], key: str) -> Any:
    """An axis may also be an argument that is a whole dict."""
    return settings.get(key, cell.config.get("task_args", {}).get(key.removeprefix("task_args.")))


def _values(settings: list[dict[str, Any]], name: str) -> list[Any]:
    return list({_text(own.get(name)): own.get(name) for own in settings}.values())


def _text(value: Any) -> str:
    """The same for 1 and 1.0."""
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)


def _has_run(cell: CellResult) -> bool:
    return cell.examples_seen is not None


def _causes(cell: CellResult) -> set[str]:
    return {cause.id for cause in cell.causes}


def _added_references(results: Results) -> list[CellResult]:
    asked = {cell.id for cell in results.cells}
    return [cell for cell in results.references if cell.id not in asked]
