"""What changed between two sweeps whose cells are matched, and whether it is more than noise."""

import math
from dataclasses import dataclass, replace

from sweepgrad.analysis import seeds
from sweepgrad.analysis.matching import Matched, Pair
from sweepgrad.analysis.seeds import SeedRuns
from sweepgrad.results import CellResult

# Two launches of one sweep differ by more than the updates of one launch do, which is all that `speed_error` sees.
SPEED_NOISE = 0.15
STANDARD_ERRORS = 3  # by which a speed must change, where that is more than SPEED_NOISE
MEMORY_NOISE = 0.02
NOT_A_CHANGE = ("started_at", "slurm_job", "also_ran")  # fields of the provenance


@dataclass(frozen=True)
class MetricChange:
    """A held-out metric of one setting, over the seeds that both sweeps have results for."""

    metric: str
    old: SeedRuns
    new: SeedRuns

    @property
    def difference(self) -> float | None:
        """None if a mean is not finite."""
        before, after = self._means
        return None if before is None or after is None else after - before

    @property
    def is_a_change(self) -> bool:
        """By more than rounding."""
        before, after = self._means
        if before is None or after is None:
            return before != after
        return not math.isclose(before, after, rel_tol=seeds.ROUNDING)

    @property
    def within_noise(self) -> bool | None:
        """Of finite means. None with one seed."""
        return seeds.within_noise(self.old.values(self.metric), self.new.values(self.metric))

    @property
    def importance(self) -> tuple[bool, float]:
        """Of a change: whether chance cannot explain it, and its relative size."""
        before, after = self._means
        if before is None or after is None:
            return True, math.inf
        return self.within_noise is False, abs(after - before) / max(abs(before), abs(after))

    @property
    def _means(self) -> tuple[float | None, float | None]:
        return self.old.mean(self.metric), self.new.mean(self.metric)


@dataclass(frozen=True)
class CostChange:
    """The speed or the peak memory of one cell in both sweeps."""

    pair: Pair
    old: float
    new: float
    beyond_noise: bool

    @property
    def relative(self) -> float:
        return self.new / self.old - 1


def provenance_changed(matched: Matched) -> list[str]:
    """The names of the fields that differ."""
    old, new = matched.old.provenance, matched.new.provenance
    return [name for name in old | new if old.get(name) != new.get(name) and name not in NOT_A_CHANGE]


def verdicts_changed(matched: Matched) -> list[Pair]:
    """The cells with another verdict or other causes, or that diverged on one side. Those that got worse come first."""

    def outcome(cell: CellResult) -> tuple[str | None, list[str], bool]:
        return cell.verdict, [cause.id for cause in cell.causes], bool(cell.divergence)

    changed = [pair for pair in matched.references + matched.pairs if outcome(pair.old) != outcome(pair.new)]
    return sorted(changed, key=lambda pair: not pair.got_worse)


def metric_names(matched: Matched) -> tuple[list[str], list[str]]:
    """Those of the matched cells in the old sweep, and in the new one."""
    old = dict.fromkeys(name for pair in matched.pairs for name in pair.old.metrics)
    new = dict.fromkeys(name for pair in matched.pairs for name in pair.new.metrics)
    return list(old), list(new)


def metrics(matched: Matched) -> list[MetricChange]:
    """Each that can be compared, whether it changed or not."""
    pairs = [pair for pair in matched.pairs if pair.old.metrics and pair.new.metrics]
    old_cells = [replace(pair.old, keys=pair.keys, label=pair.label) for pair in pairs]
    new_cells = [replace(pair.new, keys=pair.keys, label=pair.label) for pair in pairs]
    old_settings = seeds.settings(replace(matched.old, cells=old_cells))
    new_settings = seeds.settings(replace(matched.new, cells=new_cells))
    names, _ = metric_names(matched)
    found = []
    for old, new in zip(old_settings, new_settings, strict=True):
        for name in names:
            if all(name in cell.metrics for cell in old.cells + new.cells):
                found.append(MetricChange(name, old, new))
    return found


def speeds(matched: Matched) -> list[CostChange]:
    """Of the cells that were timed in both sweeps, the largest change first."""
    found = []
    for pair in matched.pairs:
        old, new = pair.old.samples_per_second, pair.new.samples_per_second
        if old and new:
            error = math.hypot(pair.old.speed_error or 0, pair.new.speed_error or 0)
            noise = max(SPEED_NOISE, STANDARD_ERRORS * error)
            found.append(CostChange(pair, old, new, beyond_noise=max(old, new) / min(old, new) > 1 + noise))
    return _largest_first(found)


def memories(matched: Matched) -> list[CostChange]:
    """Of the cells whose peak was measured in both sweeps, the largest change first."""
    found = []
    for pair in matched.pairs:
        old, new = pair.old.peak_memory_bytes, pair.new.peak_memory_bytes
        if old and new:
            found.append(CostChange(pair, old, new, beyond_noise=abs(new / old - 1) > MEMORY_NOISE))
    return _largest_first(found)


def _largest_first(changes: list[CostChange]) -> list[CostChange]:
    return sorted(changes, key=lambda change: -abs(math.log(change.new / change.old)))


def hardware(cell: CellResult) -> str | None:
    """The model of its GPU or CPU."""
    return (cell.provenance or {}).get("cpu", "CPU") if cell.hardware == "CPU" else cell.hardware


def on_other_hardware(pair: Pair) -> bool:
    if pair.old.provenance and pair.new.provenance:
        return hardware(pair.old) != hardware(pair.new)
    kinds = {pair.old.hardware, pair.new.hardware}
    return None not in kinds and len(kinds) > 1


def on_other_hosts(pair: Pair) -> bool:
    return (pair.old.provenance or {}).get("host") != (pair.new.provenance or {}).get("host")
