"""`best_by=`: which setting did best on a held-out metric."""

import math
import re
import statistics
from dataclasses import replace

from sweepgrad.analysis import direction, seeds
from sweepgrad.analysis.seeds import SeedRuns
from sweepgrad.folder.plan import Plan
from sweepgrad.folder.store import Store
from sweepgrad.results import Best, CellResult, Config, Direction, DirectionSource, SweepResult
from sweepgrad.spec import values
from sweepgrad.spec.cell import KEYS

MOST_REASONS = 3  # that are given for there being no best setting


def _read(typed: str) -> tuple[Direction | None, str]:
    found = re.fullmatch(r"(?:(min|max)\s*:)?\s*(.*)", typed, re.IGNORECASE | re.DOTALL)
    assert found
    if not found[1]:
        return None, found[2]
    return "min" if found[1].lower() == "min" else "max", found[2]


def target(typed: str) -> tuple[str, Direction | None]:
    """The name as it was typed, and the direction if that is known before anything has run."""
    way, name = _read(typed)
    return name, way or direction.by_name(re.sub("^eval/", "", name, flags=re.IGNORECASE))


def among(name: str, names: list[str]) -> str | None:
    spellings = {
        values.word(f"{prefix}{known}"): known for prefix in ("eval/", "eval_", "eval ", "") for known in names
    }
    return next((own for own in (name, name.removeprefix("eval/")) if own in names), spellings.get(values.word(name)))


def check(plan: Plan) -> None:
    """Refuses what can be seen to name no metric before anything runs. A task's metrics are known only later."""
    if plan.best_by is None:
        return
    if not (name := _read(plan.best_by)[1]):
        raise values.refuse("best_by", plan.best_by, "name a held-out metric, as in best_by=max:accuracy.")
    cells = [plan.entries[cell].settings for cell in plan.cells]
    if all(cell.script for cell in cells) and not among(name, [cell.watch for cell in cells if cell.watch]):
        fix = f"a script's only metric is the number that watch= names. Set watch={name}, if it prints that."
        raise values.refuse("best_by", plan.best_by, fix)


def choose(results: SweepResult, typed: str) -> SweepResult:
    """With `best`, or else with `why_no_best`."""
    way, name = _read(typed)
    again = "Finished cells are kept if you run the command again with the same hydra.sweep.dir."
    names = list(dict.fromkeys(metric for cell in results.cells for metric in cell.metrics))
    if not names:
        return replace(results, why_no_best="no cell has reported a held-out metric.")
    if (metric := among(name, names)) is None:
        hint = values.suggestion(name.lower(), names)
        return replace(results, why_no_best=f"no cell reports {name}, only {', '.join(names)}.{hint} {again}")
    source: DirectionSource = "best_by" if way else "name"
    if not (way := way or direction.by_name(metric)):
        right = [cell for cell in results.cells if not cell.causes] or results.cells
        source, way = "training", direction.by_training(metric, right, Store(results.dir))
    if not way:
        advice = f"Say so with best_by=max:{metric} or best_by=min:{metric}. {again}"
        return replace(results, why_no_best=f"it is not clear whether a higher {metric} is better or worse. {advice}")
    every = seeds.settings(results)
    if not (ranked := ranking(every, metric, way)):
        reasons = dict.fromkeys(filter(None, (flaw(setting, metric) for setting in every)))
        return replace(
            results, why_no_best=f"no setting has a usable {metric} ({'; '.join(list(reasons)[:MOST_REASONS])})."
        )
    return replace(results, best=_winner(ranked, metric, way, source))


def _winner(ranked: list[SeedRuns], metric: str, way: Direction, source: DirectionSource) -> Best:
    winner, own = ranked[0], ranked[0].values(metric)
    cells = [cell for cell in winner.cells if metric in cell.metrics]
    return Best(
        config=Config({key: value for key, value in cells[0].settings.items() if key != "seed" or len(cells) == 1}),
        mean=statistics.fmean(own),
        std=winner.std(metric),
        seeds=[cell.config["seed"] for cell in cells],
        metric=metric,
        label=winner.label,
        cells=[cell.id for cell in cells],
        tied_with=[other.label for other in ranked[1:] if seeds.within_noise(own, other.values(metric))],
        direction=way,
        direction_from=source,
    )


def is_miscounted(cell: CellResult) -> bool:
    return any(cause.id == "metric_mismatch" for cause in cell.causes)


def _has_diverged(cell: CellResult) -> bool:
    """For good. The metrics of a run that blew up and stayed finite are real, and may compete."""
    ended_in_nan = cell.diverged_at is not None and cell.loss is None and bool(cell.metrics)
    return ended_in_nan or any(remark.id in ("diverged", "diverged_alone") for remark in cell.remarks)


def bugs(setting: SeedRuns) -> list[str]:
    return list(dict.fromkeys(cause.id for cell in setting.cells for cause in cell.causes if cause.kind == "bug"))


def deliberate_faults(cell: CellResult) -> list[tuple[str, str]]:
    """Its keys whose values are wrong on purpose, with those values."""
    return [(name, cell.config[name]) for name, key in KEYS.items() if key.faults and cell.config[name] in key.faults]


def flaw(setting: SeedRuns, metric: str) -> str | None:
    """Why its mean cannot be taken at face value, if it cannot."""

    def in_some(count: int, what: str) -> str:
        return f"{what} in {count} of {len(setting.cells)} seeds" if len(setting.cells) > 1 else what

    if any(map(is_miscounted, setting.cells)):
        return "its metrics are computed wrongly"
    if diverged := sum(cell.metrics.get(metric, 0) is None for cell in setting.cells):
        return in_some(diverged, f"{metric} was not finite")
    if diverged := sum(map(_has_diverged, setting.cells)):  # The argmax of NaN still scores one class.
        return in_some(diverged, "its loss was not finite")
    for verdict, what in (("failed", "it failed"), ("skipped", "it was skipped"), (None, "it has not finished")):
        if missing := sum(cell.verdict == verdict and not cell.metrics for cell in setting.cells):
            return in_some(missing, what)
    silent = sum(metric not in cell.metrics for cell in setting.cells)
    return in_some(silent, f"it reports no {metric}") if silent else None


def ranking(settings: list[SeedRuns], metric: str, way: Direction) -> list[SeedRuns]:
    """The settings that may win, the best first.

    One that lacks a seed might owe its mean to the luck of the others, so it competes only if all lack one.
    """
    usable = [
        setting
        for setting in settings
        if setting.values(metric) and not any(is_miscounted(cell) or _has_diverged(cell) for cell in setting.cells)
    ]
    ranked = [setting for setting in usable if not flaw(setting, metric)] or usable
    score = {one: statistics.fmean(one.values(metric)) * (1 if way == "min" else -1) for one in ranked}
    top = min(score.values(), default=0.0)

    def place(setting: SeedRuns) -> tuple[float, bool]:
        """Rounding must not decide. Among equals, one with no fault comes first, and then the grid's order holds."""
        own = score[setting]
        faulty = bool(bugs(setting) or deliberate_faults(setting.cells[0]))
        return top if math.isclose(own, top, rel_tol=seeds.ROUNDING) else own, faulty

    return sorted(ranked, key=place)
