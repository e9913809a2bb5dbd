"""Which way of running one and the same training is the fastest."""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass

from sweepgrad.analysis import seeds
from sweepgrad.analysis.best import deliberate_faults
from sweepgrad.report.formats import FORMATS
from sweepgrad.report.words import lacks_only_a_reference
from sweepgrad.results import CellResult, SweepResult
from sweepgrad.spec.cell import KEYS
from sweepgrad.spec.keys import SAME
from sweepgrad.spec.values import show

TIED = 0.05  # Timings closer than this, or than twice their standard error, are tied.
MOST_NAMED = 3
# The keys that say how a training is run, and not what is trained: those that the reference resets, and a few more.
HOW = {name for name, key in KEYS.items() if key.reference is not SAME}
HOW |= {"seed", "num_workers", "device", "eval_every", "probe", "save_weights", "stand_in", "gpus_shown", "files"}
HOW |= {"network", "network_allow"}


@dataclass(frozen=True)
class Timing:
    """Of one setting, over its seeds."""

    setting: seeds.SeedRuns
    speed: float
    error: float  # relative
    caveat: str | None


def fastest(results: SweepResult) -> str | None:
    """Compares only cells that train the same thing, and says so when that means little."""
    problems: dict[str, list[seeds.SeedRuns]] = defaultdict(list)
    for setting in seeds.settings(results):
        if timed := [cell for cell in setting.cells if cell.samples_per_second]:
            problems[_problem(timed[0])].append(setting)
    races = [(own, race) for own in problems.values() if len(race := _race(own)) > 1]
    if not races:
        return None
    kind = "" if any(map(lacks_only_a_reference, results.cells)) else "equivalent "
    if len(problems) == 1:
        return _winner(f"Fastest {kind}cell", *races[0])
    if not results.best:
        return _of_several_problems(races, kind)
    for own, race in races:
        if any(setting.label == results.best.label for setting in own):
            return _winner(f"Fastest {kind}way to run the best setting", own, race)
    return None


def _of_several_problems(races: list[tuple[list[seeds.SeedRuns], list[Timing]]], kind: str) -> str:
    """For each problem, `races` has its settings and their timings."""
    opening = "Speed is compared only between cells that train the same thing, and does not say which trains better."
    layouts = {_keys(race[0].setting, how=True) for _, race in races}
    if len(races) > MOST_NAMED and len(layouts) == 1 and not any(_ties(race) for _, race in races):
        text = f"{opening} In all {len(races)} such comparisons, {layouts.pop()} was the fastest {kind}cell."
        caveats = [timing.caveat for _, race in races for timing in race if timing.caveat]
        return f"{text} Some timings are not representative: {caveats[0]}." if caveats else text
    problems = [own for own, _ in races]
    texts = [_winner(f"Fastest at {_what(own[0], problems)}", own, race) for own, race in races[:MOST_NAMED]]
    if len(races) > MOST_NAMED:
        texts.append(f"{len(races) - MOST_NAMED} more comparisons are left to the table.")
    return " ".join([opening, *texts])


def _problem(cell: CellResult) -> str:
    """The batch is the one that was measured, since a pinned micro_batch makes it grow with the layout."""
    what = {name: value for name, value in cell.config.items() if name in KEYS and name not in HOW}
    return repr([what, cell.config["clip"] == "none", cell.effective_batch])


def _keys(setting: seeds.SeedRuns, how: bool) -> str:
    return " ".join(f"{name}={show(value)}" for name, value in setting.keys.items() if (name in HOW) == how)


def _what(setting: seeds.SeedRuns, problems: list[list[seeds.SeedRuns]]) -> str:
    """What sets its problem apart. Keys that say how to run may also change the batch, or turn the clip off."""

    def traits(cell: CellResult) -> list[str]:
        return [f"a batch of {cell.effective_batch}", "clip=none" if cell.config["clip"] == "none" else "clipping on"]

    every = zip(traits(setting.cells[0]), *(traits(own[0].cells[0]) for own in problems), strict=True)
    apart = [own for own, *others in every if set(others) != {own}]
    return (
        ", ".join(filter(None, [_keys(setting, how=False), *apart])) or f"a batch of {setting.cells[0].effective_batch}"
    )


def _is_faulty(setting: seeds.SeedRuns) -> bool:
    """A deliberate fault is equivalent in a layout where it cannot act, but nobody should be advised to use it."""
    return bool(deliberate_faults(setting.cells[0]))


def _passed(cell: CellResult) -> bool:
    return (cell.verdict == "equivalent" or lacks_only_a_reference(cell)) and not cell.divergence


def _race(settings: list[seeds.SeedRuns]) -> list[Timing]:
    """The settings in which no fault was found, the fastest first."""
    timed = [(setting, [cell for cell in setting.cells if cell.samples_per_second]) for setting in settings]
    timed = [(own, cells) for own, cells in timed if all(map(_passed, cells))]
    timed = [(own, cells) for own, cells in timed if not _is_faulty(own)]
    loading = any(_waits_for_data(cell) for _, cells in timed for cell in cells)
    return sorted((_timing(own, cells, loading) for own, cells in timed), key=lambda timing: -timing.speed)


def _waits_for_data(cell: CellResult) -> bool:
    return (cell.loading_samples_per_second or math.inf) < (cell.samples_per_second or 0)


def with_loading(cell: CellResult) -> float:
    """Workers load while the model trains. Without them, the two take turns."""
    training, loading = cell.samples_per_second or math.inf, cell.loading_samples_per_second or math.inf
    return min(training, loading) if cell.config["num_workers"] else 1 / (1 / training + 1 / loading)


def _timing(setting: seeds.SeedRuns, cells: list[CellResult], loading: bool) -> Timing:
    speeds = [with_loading(cell) if loading else cell.samples_per_second or 0.0 for cell in cells]
    speed = statistics.fmean(speeds)
    between = statistics.stdev(speeds) / speed if len(speeds) > 1 else 0.0
    error = max(between, *(cell.speed_error or 0.0 for cell in cells)) / math.sqrt(len(cells))
    return Timing(setting, speed, error, next((cell.timing_caveat for cell in cells if cell.timing_caveat), None))


def margin(*errors: float) -> float:
    """The relative gap that noise can explain. `errors` are two speeds' relative standard errors."""
    return 2 * math.hypot(*errors)


def is_tied(fast: float, slow: float, *errors: float) -> bool:
    return 1 - slow / fast <= max(TIED, margin(*errors))


def _ties(race: list[Timing]) -> list[Timing]:
    first = race[0]
    return [t for t in race[1:] if is_tied(first.speed, t.speed, first.error, t.error)]


def _winner(title: str, settings: list[seeds.SeedRuns], race: list[Timing]) -> str:
    first, ties = race[0], _ties(race)
    if any(_is_faulty(own) and own.cells[0].verdict == "equivalent" for own in settings):
        title += ", deliberate faults aside"
    text = f"{title}: {first.setting.label}, at {FORMATS['rate'](first.speed)} samples/s"
    loading = any(_waits_for_data(cell) for timing in race for cell in timing.setting.cells)
    text += " once loading the data is counted." if loading else "."
    if ties:
        others = ties[0].setting.label if len(ties) == 1 else f"{len(ties)} others"
        text += f" It is tied with {others}, within timing noise."
    if first.caveat:
        text += f" Its timing is not representative: {first.caveat}."
    elif doubtful := [timing for timing in race if timing.caveat]:
        text += f" The timing of {len(doubtful)} of the others is not representative: {doubtful[-1].caveat}."
    return text
