"""Cells that differ only in their seed, taken together as one setting."""

import math
import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

from sweepgrad.results import CellResult, SeedGroup, SweepResult, unique
from sweepgrad.spec.values import show

# Student's t that chance exceeds one time in 20, in either direction, from these degrees of freedom on.
CRITICAL_T = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776, 5: 2.571, 6: 2.447, 7: 2.365, 8: 2.306, 10: 2.228, 12: 2.179}
CRITICAL_T |= {15: 2.131, 20: 2.086, 30: 2.042, 60: 2.0}
ROUNDING = 1e-5  # Means that are relatively closer than this are equal: layouts of one run differ by as much.


@dataclass(frozen=True, eq=False)
class SeedRuns:
    """The runs of one setting: one cell for each seed."""

    label: str
    keys: dict[str, Any]
    cells: list[CellResult]

    @property
    def finished(self) -> list[CellResult]:
        return [cell for cell in self.cells if cell.metrics]

    def values(self, metric: str) -> list[float]:
        """One for each seed that has the metric; none if any of them is not finite."""
        found = [cell.metrics[metric] for cell in self.cells if metric in cell.metrics]
        finite = [value for value in found if value is not None]
        return finite if finite == found else []

    def mean(self, metric: str) -> float | None:
        return statistics.fmean(values) if (values := self.values(metric)) else None

    def std(self, metric: str) -> float | None:
        return statistics.stdev(values) if len(values := self.values(metric)) > 1 else None


def _seed_keys(keys: list[dict[str, Any]]) -> set[str]:
    """`seed`, and the keys that were given its value, as by +task_args.split_seed=${seed}."""
    if not keys or "seed" not in keys[0]:
        return set()
    return {name for name in keys[0] if "seed" in name.lower() and all(own[name] == own["seed"] for own in keys)}


def alike(keys: list[dict[str, Any]]) -> list[list[int]]:
    """Given each cell's varying keys, the places of those that differ only in their seed."""
    ignored, seen, places = _seed_keys(keys), Counter[str](), defaultdict(list)
    for place, own in enumerate(keys):
        seen[repr(own)] += 1  # Cells that differ in a hidden secret look the same, and are not.
        places[repr([value for name, value in own.items() if name not in ignored]), seen[repr(own)]].append(place)
    return list(places.values())


def settings(results: SweepResult) -> list[SeedRuns]:
    """In grid order. If `seed` does not vary, each cell is one."""
    cells = unique(results.cells)
    ignored, found = _seed_keys([cell.keys for cell in cells]), []
    for places in alike([cell.keys for cell in cells]):
        first = cells[places[0]]
        keys = {name: value for name, value in first.keys.items() if name not in ignored}
        label = " ".join(f"{name}={show(value)}" for name, value in keys.items()) if ignored else first.label
        found.append(SeedRuns(label or "the only setting", keys, [cells[place] for place in places]))
    return found


def groups(results: SweepResult) -> list[SeedGroup]:
    def group(setting: SeedRuns) -> SeedGroup:
        names = dict.fromkeys(name for cell in setting.cells for name in cell.metrics)
        ids, seeds = [cell.id for cell in setting.cells], [cell.config["seed"] for cell in setting.finished]
        mean, std = ({name: figure(name) for name in names} for figure in (setting.mean, setting.std))
        return SeedGroup(setting.label, setting.keys, ids, seeds, mean, std)

    return [group(setting) for setting in settings(results)] if "seed" in results.varying else []


def within_noise(one: list[float], other: list[float]) -> bool | None:
    """Whether other seeds could explain the gap between two means, by a t-test at 5%. None if there is no spread.

    The seeds are not paired: that would call a steady difference real even where the choice of seed matters far more.
    """
    means = statistics.fmean(one), statistics.fmean(other)
    if math.isclose(*means, rel_tol=ROUNDING):
        return True
    if not (freedom := len(one) + len(other) - 2):
        return None
    spread = math.hypot(*(value - mean for values, mean in zip((one, other), means, strict=True) for value in values))
    error = spread * math.sqrt((1 / len(one) + 1 / len(other)) / freedom)
    return abs(means[0] - means[1]) <= error * CRITICAL_T[max(known for known in CRITICAL_T if known <= freedom)]
