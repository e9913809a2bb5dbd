"""The tables of cells and of seed groups: only the keys that vary, and as many results as the width allows."""

import math
import re
import statistics
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from rich.text import Text

from sweepgrad.analysis import best, seeds
from sweepgrad.folder.round import Activity, Standing
from sweepgrad.report import columns, formats, words
from sweepgrad.report.columns import Texts
from sweepgrad.report.findings import metrics_in_a_table
from sweepgrad.results import FIELDS, CellResult, Column, SweepResult, unique
from sweepgrad.spec.cell import KEYS, LAYOUT_KEYS
from sweepgrad.spec.values import printable, show

COLOURS = {"equivalent": "green", "differs": "red", "inconclusive": "yellow", "failed": "magenta", "skipped": "dim"}
COLOURS |= {"diverged": "yellow"}
MOST_ROWS, MOST_GROUPS = 60, 30
MOST_REFERENCES = 10  # rows, in a sweep that has too many to show all
LEADING_METRICS = 3  # of the user's own, which get the priority FIRST_METRICS
NARROWEST_STATE = 36  # characters. A job's state is of no use cut short.
# Priorities, among those in results.Column. The user's own metrics that do not fit move to a further table.
FIRST_METRICS, HELD_OUT_LOSS, FURTHER_METRICS, TRAINING_LOSS, LOSS_TERMS = 0.5, 1.5, 6, 9, 11
Activities = Mapping[str, Activity]  # by cell
Standings = Mapping[str, Standing] | None  # by cell, for `status`


@dataclass(frozen=True)
class Table:
    columns: list[Texts]
    more: str | None = None  # says which rows were left out
    title: str | None = None

    def footnotes(self, shown: list[Texts] | None = None) -> list[str]:
        return [*filter(None, [self.more]), *columns.footnotes(shown or self.columns)]


def of_cells(results: SweepResult, activity: Activities, standings: Standings = None) -> Table:
    serving = {cell.reference for cell in results.cells if not cell.is_reference}
    every_reference = [cell for cell in results.references if cell.id in serving]
    fit_in = standings or len(every_reference) + len(results.cells) <= MOST_ROWS
    references = every_reference if fit_in else every_reference[:MOST_REFERENCES]
    shown = {cell.id for cell in references}
    others = [cell for cell in unique(results.cells) if cell.id not in shown]
    cells = references + (others if standings else _sample(others, activity, results))
    commands = {cell.reference for cell in results.cells if cell.config.get("against")}
    outcomes = [
        _as_reference(cell, activity, commands) if cell.id in shown else outcome(cell, activity) for cell in cells
    ]
    every = [
        *_keys(results.varying or list(LAYOUT_KEYS), list(map(_as_run, cells))),
        Texts("verdict", outcomes, right=False, styles=list(map(_colour, cells))),
    ]
    if standings:
        every.insert(0, Texts("id", [cell.id for cell in cells], right=False))
        every += _standing([standings[cell.id] for cell in cells])
    every += _figures(cells, results, training_loss=not standings)
    hidden = len(unique(every_reference + results.cells)) - len(cells)
    more = f"... and {hidden} more cells with the same outcomes. The report has every one." if hidden else None
    return Table([column for column in every if any(column.texts)], more)


def of_seeds(results: SweepResult) -> Table | None:
    """The best first, if one was named."""
    settings = seeds.settings(results)
    if "seed" not in results.varying or not any(len(setting.finished) > 1 for setting in settings):
        return None
    if found := results.best:
        ranked = best.ranking(settings, found.metric, found.direction)
        places = {setting: place for place, setting in enumerate(ranked)}
        settings.sort(key=lambda setting: places.get(setting, len(places)))
    shown, hidden = settings[:MOST_GROUPS], len(settings[MOST_GROUPS:])

    def spreads(name: str) -> list[str]:
        return [_spread(setting, name) for setting in shown]

    def changes(name: str) -> list[str]:
        return [_mean_change(setting, name) for setting in shown]

    worst = [max(setting.cells, key=lambda cell: len(cell.causes)) for setting in shown]
    every = [
        *_keys(list(shown[0].keys), [setting.keys for setting in shown]),
        Texts("seeds", list(map(_seeds_done, shown))),
        *_metrics(results, spreads, changes, footnote=None),
        Texts("diverged", list(map(_seeds_diverged, shown))),
        Texts("differs", [cell.causes[0].id if cell.causes else "" for cell in worst], right=False, priority=1),
    ]
    return Table(
        [column for column in every if any(column.texts)],
        f"... and {hidden} more settings. results.json has every one." if hidden else None,
        "Mean ± standard deviation over seeds" + (", the best first" if results.best and len(shown) > 1 else ""),
    )


def _seeds_done(setting: seeds.SeedRuns) -> str:
    done, asked = len(setting.finished), len(setting.cells)
    return str(done) if done == asked else f"{done} of {asked}"


def _seeds_diverged(setting: seeds.SeedRuns) -> str:
    count = sum(cell.diverged_at is not None for cell in setting.cells)
    return f"{count} of {len(setting.cells)}" if count else ""


def _spread(setting: seeds.SeedRuns, metric: str) -> str:
    if not any(metric in cell.metrics for cell in setting.cells):
        return ""
    return formats.spread(setting.mean(metric), setting.std(metric))


def _mean_change(setting: seeds.SeedRuns, metric: str) -> str:
    """From the baseline."""
    own = [cell.metric_changes[metric] for cell in setting.cells if cell.baseline and metric in cell.metric_changes]
    return formats.change(statistics.fmean(own) if own else None)


def _as_run(cell: CellResult) -> dict[str, Any]:
    """A reference whose batch did not fit has accumulated, whatever was planned."""
    return (cell.keys or cell.config) | {"accum_steps": cell.config["accum_steps"]}


def _keys(names: list[str], rows: list[dict[str, Any]]) -> Iterator[Texts]:
    for key in names:
        argument = key.removeprefix("task_args.").removeprefix("script_args.")
        title = argument if argument not in [*KEYS, *names] else (key in KEYS and KEYS[key].title) or key
        yield Texts(title, [show(row[key]) for row in rows], right=False, names_the_row=True)


def _figures(cells: list[CellResult], results: SweepResult, training_loss: bool) -> Iterator[Texts]:
    for name, declared in FIELDS.items():
        if declared.column:
            if _is_worth_a_column(name, cells, results):
                yield _figure(cells, name, declared.column)
        elif name == "loss" and training_loss:
            yield Texts("train loss", [formats.number(cell.loss) for cell in cells], priority=TRAINING_LOSS)
        elif name == "metrics":
            yield from _metrics(
                results,
                lambda metric: [formats.metric(cell.metrics, metric) for cell in cells],
                lambda metric: [formats.change(c.metric_changes.get(metric) if c.baseline else None) for c in cells],
                footnote=words.about_metrics(results),
            )


def _is_worth_a_column(field: str, cells: list[CellResult], results: SweepResult) -> bool:
    """These two would each cost a line of the legend, and tell nothing."""
    if field == "syncs_per_step":
        return len({cell.syncs_per_step for cell in cells} - {None}) > 1
    is_an_audit = len(results.cells) == 1 and results.cells[0].config["script"]
    return not (field == "samples_per_second" and is_an_audit)  # The recorder slows a script down.


def _metrics(
    results: SweepResult, values: Callable[[str], list[str]], changes: Callable[[str], list[str]], footnote: str | None
) -> Iterator[Texts]:
    """Each metric, and beside it its difference from the baseline."""
    names = metrics_in_a_table(results)
    own = [name for name in names if not words.is_a_loss(name) or (results.best and name == results.best.metric)]
    for name in names:
        if name in own:
            priority = FIRST_METRICS if name in own[:LEADING_METRICS] else FURTHER_METRICS
        else:
            priority = LOSS_TERMS if name != "loss" else HELD_OUT_LOSS if own else FIRST_METRICS
        title, kept = words.short_title(results, name), priority in (FIRST_METRICS, FURTHER_METRICS)
        yield Texts(title, values(name), priority=priority, footnote=footnote if kept else None, kept=kept)
        if name == "loss" or kept:
            priority = priority if kept else FURTHER_METRICS
            yield Texts(f"Δ {name}", changes(name), priority=priority, footnote=words.CHANGE, kept=kept)


def _figure(cells: list[CellResult], name: str, column: Column) -> Texts:
    texts = []
    caveats: dict[str, dict[str, None]] = {}  # by their words without the figures
    for cell in cells:
        value = getattr(cell, name)
        texts.append("" if value is None else formats.FORMATS[column.format](value))
        if column.timed and value and cell.timing_caveat:
            texts[-1] = "~" + texts[-1]
            for caveat in cell.timing_caveat.split("; "):
                caveats.setdefault(re.sub(r"[\d.,]", "", caveat), {})[caveat] = None
    reasons = [next(iter(own)) + (" (the figures vary)" if len(own) > 1 else "") for own in caveats.values()]
    footnote = f"~ not representative: {'; '.join(reasons)}." if reasons else words.legend(name, cells)
    varies = len(set(texts) - {""}) > 1
    priority = column.priority_if_varying if varies and column.priority_if_varying else column.priority
    return Texts(column.short or column.title, texts, priority=priority, footnote=footnote)


def _standing(cells: list[Standing]) -> Iterator[Texts]:
    yield Texts("step", ["/".join(str(n) for n in (cell.step, cell.steps) if n is not None) for cell in cells])
    yield Texts("train loss", [formats.number(cell.loss) for cell in cells])
    yield Texts("Slurm job", [cell.job for cell in cells], right=False)


def outcome(cell: CellResult, activity: Activities, count_other_causes: bool = True) -> str:
    return with_divergence(_verdict(cell, activity, count_other_causes), cell)


def with_divergence(text: str, cell: CellResult) -> str:
    """It is said last, since a column that is too wide loses its start."""
    return f"{text}, diverged" if cell.divergence else text


def _verdict(cell: CellResult, activity: Activities, count_other_causes: bool) -> str:
    if cell.verdict is None and cell.effective_batch is not None:
        return "awaits reference"
    if cell.verdict is None:
        return activity[cell.id].text if cell.id in activity else "stopped"
    if words.lacks_only_a_reference(cell):
        return words.NO_REFERENCE
    text = f"{cell.verdict}: {cell.causes[0].id}" if cell.causes else cell.verdict
    return f"{text} +{len(cell.causes) - 1}" if count_other_causes and len(cell.causes) > 1 else text


def lines(results: SweepResult, activity: Activities, width: int, standings: Standings = None) -> list[Text]:
    narrowest = NARROWEST_STATE if standings else columns.NARROWEST
    return list(draw(of_cells(results, activity, standings), width, narrowest))


def draw(table: Table, width: int, narrowest: int = columns.NARROWEST) -> Iterator[Text]:
    parts = columns.fit(table.columns, width, narrowest)
    if table.title:
        yield Text(table.title, "bold")
    for place, part in enumerate(parts):
        if place:
            yield Text()
        yield from columns.draw(part)
    for text in table.footnotes([column for part in parts for column in part]):
        yield from (Text(line, "dim") for line in textwrap.wrap(printable(text), min(width, columns.WIDEST_PROSE)))


def _colour(cell: CellResult) -> str:
    if cell.divergence and not (cell.causes or cell.error):
        return COLOURS["diverged"]
    return "" if words.lacks_only_a_reference(cell) else COLOURS.get(cell.verdict or "", "")


def _as_reference(cell: CellResult, activity: Activities, other_commands: set[str | None]) -> str:
    if cell.id in other_commands and cell.verdict in ("equivalent", "inconclusive"):  # It has no twin to be judged by.
        return with_divergence("the other command", cell)
    if cell.verdict == "equivalent":
        return with_divergence("reference", cell)
    return f"{outcome(cell, activity)} (reference)"


def _sample(cells: list[CellResult], activity: Activities, results: SweepResult) -> list[CellResult]:
    """All cells, or in a large grid a few with each outcome: the best, if `best_by` says which, and else the first."""
    if len(cells) <= MOST_ROWS:
        return cells

    def place(cell: CellResult) -> tuple[bool, float]:
        if not (found := results.best) or (value := cell.metrics.get(found.metric)) is None:
            return True, math.inf
        return cell.id not in found.cells, value if found.direction == "min" else -value

    kinds = {cell.id: outcome(cell, activity, count_other_causes=False) for cell in cells}
    each, seen, kept = max(1, MOST_ROWS // 2 // len(set(kinds.values()))), Counter[str](), set()
    for cell in sorted(cells, key=place):
        seen[kinds[cell.id]] += 1
        if seen[kinds[cell.id]] <= each:
            kept.add(cell.id)
    return [cell for cell in cells if cell.id in kept]
