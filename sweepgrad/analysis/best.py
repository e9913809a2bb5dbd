"""`best_by=`: which setting did best on a held-out metric."""

import math
import re
import statistics
from dataclasses import replace

from sweepgrad.analysis import direction, seeds
from sweepgrad.analysis.seeds import SeedRuns
from sweepgrad.folder.history import RENAMED
from sweepgrad.folder.plan import Plan
from sweepgrad.folder.store import Store
from sweepgrad.results import Best, CellResult, Config, Direction, DirectionSource, SweepResult
from sweepgrad.spec import values
from sweepgrad.spec.cell import ARGUMENTS, KEYS

AGAIN = "Finished cells are kept if you run the command again with the same hydra.sweep.dir."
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
    """Loggers write one name in several ways, as eval_loss and eval/loss."""

    def plain(text: str) -> str:
        return re.sub("[/. ]", "_", values.word(text))

    spellings = {plain(known.removeprefix(RENAMED)): known for known in names}
    spellings = (
        {plain(f"eval/{known}"): known for known in names} | spellings | {plain(known): known for known in names}
    )
    return next((own for own in (name, name.removeprefix("eval/")) if own in names), spellings.get(plain(name)))


def check(typed: str | None) -> None:
    if typed is not None and not _read(typed)[1]:
        raise values.refuse("best_by", typed, "name a held-out metric, as in best_by=max:accuracy.")


def why_not_in(cell: CellResult, typed: str) -> str | None:
    """For the first cell that has ended."""
    name = _read(typed)[1]
    return None if among(name, list(cell.metrics)) else f"the first cell {_lacking(name, [cell], 'does not report')}"


def all_report_alike(plan: Plan) -> bool:
    """The cells run the same code for as long, and only numbers part them."""
    cells = [plan.entries[cell] for cell in plan.cells]
    of_code = (key for key in plan.varying if key.startswith(ARGUMENTS) or key in ("task", "script", "steps"))
    differing = {type(entry.settings.value(key)) for key in of_code for entry in cells}
    return differing <= {int, float} and "steps" not in plan.varying and len({entry.source for entry in cells}) == 1


def _lacking(name: str, cells: list[CellResult], verb: str) -> str:
    names = list(dict.fromkeys(metric for cell in cells for metric in cell.metrics))
    text = f"{verb} {name}, only {', '.join(names)}." if names else f"{verb} {name}, or any other metric."
    text += values.suggestion(name.lower(), names)
    if stopped := next((cell for cell in cells if cell.stopped_early), None):
        text += f" The script was stopped after {stopped.updates} updates, and steps=all runs it to its end."
    if any(cell.config["script"] for cell in cells):
        text += f" If it only prints that number, add watch={name}."
    return f"{text} {AGAIN}"


def choose(results: SweepResult, typed: str) -> SweepResult:
    """With `best`, or else with `why_no_best`."""
    way, name = _read(typed)
    if (metric := among(name, list(dict.fromkeys(one for cell in results.cells for one in cell.metrics)))) is None:
        return replace(results, why_no_best=f"no cell {_lacking(name, results.cells, 'reports')}")
    source: DirectionSource = "best_by" if way else "name"
    if not (way := way or direction.by_name(metric)):
        right = [cell for cell in results.cells if not cell.causes] or results.cells
        source, way = "training", direction.by_training(metric, right, Store(results.dir))
    if not way:
        advice = f"Say so with best_by=max:{metric} or best_by=min:{metric}. {AGAIN}"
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
