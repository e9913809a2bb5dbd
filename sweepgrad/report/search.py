"""What a search found, in words: the best setting, how sure that is, and what the baseline was."""

import math
from collections.abc import Iterator

from sweepgrad.analysis import best as choosing
from sweepgrad.analysis import seeds
from sweepgrad.analysis.seeds import SeedRuns
from sweepgrad.report import formats, words
from sweepgrad.results import Best, SweepResult, unique
from sweepgrad.spec.values import counted

MOST_NAMED = 3


def best(results: SweepResult) -> str | None:
    """None unless `best_by` was set."""
    if (found := results.best) is None:
        return results.why_no_best and f"No best setting can be named: {results.why_no_best}"
    every = seeds.settings(results)
    ranked = choosing.ranking(every, found.metric, found.direction)
    in_the_running = set(ranked)
    figure = _figure(ranked[0], found.metric)
    figure += f" over {len(found.seeds)} seeds" if found.std is not None else ""
    sentences = [
        f"Best by {words.metric_kind(results)} {found.metric} ({_which_way(found)}): {found.label}, with {figure}.",
        *_how_sure(found, ranked),
        *_doubts(found, ranked),
        *_left_out(found, [setting for setting in every if setting not in in_the_running]),
    ]
    return " ".join(sentences)


def _figure(setting: SeedRuns, metric: str) -> str:
    return formats.spread(setting.mean(metric), setting.std(metric))


def _named(texts: list[str]) -> str:
    rest = len(texts) - MOST_NAMED
    return "; ".join(texts[:MOST_NAMED]) + (f"; and {rest} more" if rest > 0 else "")


def _which_way(found: Best) -> str:
    better, moved, other = ("lower", "lowered", "max") if found.direction == "min" else ("higher", "raised", "min")
    if found.direction_from == "training":
        return f"{better} is taken as better, since training {moved} it; if not, set best_by={other}:{found.metric}"
    return f"{better} is better"


def _how_sure(found: Best, ranked: list[SeedRuns]) -> Iterator[str]:
    def described(setting: SeedRuns) -> str:
        bug = ", with a bug" if choosing.bugs(setting) else ""
        return f"{setting.label} ({_figure(setting, found.metric)}{bug})"

    by_noise: dict[bool | None, list[SeedRuns]] = {True: [], None: [], False: []}
    for other in ranked[1:]:
        by_noise[seeds.within_noise(ranked[0].values(found.metric), other.values(found.metric))].append(other)
    tied, with_one_seed, beaten = by_noise[True], by_noise[None], by_noise[False]
    same = [other for other in tied if math.isclose(other.mean(found.metric) or 0, found.mean, rel_tol=seeds.ROUNDING)]
    if same:
        yield f"It is tied with {_named([other.label for other in same])}: they differ by rounding noise at most."
    if tied := [other for other in tied if other not in same]:
        yield f"It is within the noise of {_named(list(map(described, tied)))}, so it is not shown to be better."
    if with_one_seed:
        yield f"Next is {described(with_one_seed[0])}."
        yield "One seed cannot tell whether that gap is luck: sweep seed=0,1,2 as well."
    elif beaten and not tied:
        yield f"It leads {described(beaten[0])} by more than the spread between seeds explains."
    if len(ranked) == 1:
        yield "There is no other setting to compare it with."


def _doubts(found: Best, ranked: list[SeedRuns]) -> Iterator[str]:
    winner = ranked[0]
    if flaw := choosing.flaw(winner, found.metric):
        yield f"No setting has all its seeds, so this may change: {flaw}."
    if any((r.id, r.about) == ("metric_is_no_mean", found.metric) for s in ranked for c in s.cells for r in c.remarks):
        yield (
            f"But {found.metric} was averaged over batches, which is not its value on the whole set, so this order may "
            "be wrong. Compute it with the task's predict and score."
        )
    if any(cell.divergence for cell in winner.cells):
        yield "But its training loss diverged."
    if bugs := choosing.bugs(winner):
        yield f"But it has a bug ({', '.join(bugs)}), so it does not train as its settings say."
        if clean := next((setting for setting in ranked if not choosing.bugs(setting)), None):
            yield f"The best with no bug found is {clean.label}, with {_figure(clean, found.metric)}."


def _left_out(found: Best, settings: list[SeedRuns]) -> Iterator[str]:
    def looks_better(setting: SeedRuns) -> bool:
        mean = setting.mean(found.metric)
        return mean is not None and (mean < found.mean if found.direction == "min" else mean > found.mean)

    texts = [
        f"{setting.label}, as {choosing.flaw(setting, found.metric)}"
        + (f", though it shows {_figure(setting, found.metric)}" if looks_better(setting) else "")
        for setting in sorted(settings, key=looks_better, reverse=True)
    ]
    if texts:
        yield f"Left out: {_named(texts)}."


def baseline(results: SweepResult) -> str | None:
    """What the differences in the tables are taken from. None unless a baseline was pinned."""
    ids = {cell.baseline for cell in results.cells}
    if not (pinned := [cell for cell in unique(results.references + results.cells) if cell.id in ids]):
        return None
    text = pinned[0].label
    if len(pinned) > 1:
        text = " ".join(word for word in text.split(" ") if not word.startswith("seed=")) + ", with the same seed"
    missing = sum(not cell.metrics for cell in pinned)
    lacking = f" {counted(missing, 'run')} of it gave no metrics, so some differences are missing." if missing else ""
    return f"The baseline is {text}.{lacking}"
