"""The answer of a search of layouts, for the terminal, the page and the summary."""

import re
import textwrap
from collections import Counter
from collections.abc import Iterator
from typing import get_args

from rich.text import Text

from sweepgrad.analysis.tuning import Candidate, Compiling, Outcome, TuneResult
from sweepgrad.report import table
from sweepgrad.report.columns import Texts
from sweepgrad.report.formats import FORMATS, number, short
from sweepgrad.report.speed import TIED
from sweepgrad.report.text import PLAIN_WIDTH, paragraph
from sweepgrad.results import Failure
from sweepgrad.spec.cell import KEYS, LAYOUT_KEYS
from sweepgrad.spec.values import counted, printable, show, size

QUESTION = "Which layout is the fastest that trains the same?"
MOST_ROWS, MOST_NAMED, LONGEST_REASON = 24, 3, 400
NARROWEST = len("for comparison")  # characters of a column, so that no outcome is cut
COLOURS = {"best": "bold green", "tied": "green", "rejected": "red", "failed": "magenta"}
OBSTACLES = {  # by outcome
    "rejected": "Rejected",
    "passed_over": "Passed over",
    "failed": "Failed",
    "skipped": "Skipped",
}


def sentences(tuning: TuneResult, with_times: bool = True) -> list[str]:
    """The answer, and then why other layouts could not be used."""
    settings = [f"Settings: {_settings(tuning.best)}"] if tuning.best and not tuning.of_a_script else []
    settings += [f"Command: {tuning.command}"] if tuning.best and tuning.of_a_script else []
    return [*_answer(tuning, with_times), *settings, *(text for text, _ in _obstacles(tuning))]


def tally(tuning: TuneResult) -> str:
    found = Counter(one.outcome for one in tuning.candidates)
    parts = [f"{found[outcome]} {outcome.replace('_', ' ')}" for outcome in get_args(Outcome) if found[outcome]]
    return f"{counted(len(tuning.candidates), 'layout')}: {', '.join(parts)}"


def times(tuning: TuneResult) -> list[tuple[str, float, str]]:
    """Each part of an update: its name, its share of the time, and both in words."""
    if not (total := sum(tuning.seconds.values())):
        return []
    return [
        (part, spent / total, f"{part} {_duration(spent)} ({spent / total:.0%})")
        for part, spent in tuning.seconds.items()
    ]


def plain(tuning: TuneResult) -> str:
    return "\n".join(line.plain for line in lines(tuning, PLAIN_WIDTH)).rstrip()


def lines(tuning: TuneResult, width: int) -> Iterator[Text]:
    first, *rest = _answer(tuning)
    yield Text(paragraph(first, width).plain, "bold")
    yield from (paragraph(text, width, lead="  - ") for text in rest)
    yield Text()
    if tuning.best:
        copied = (
            f"Command to copy:\n  {tuning.command}"
            if tuning.of_a_script
            else f"Settings to copy:\n  {_settings(tuning.best)}"
        )
        yield Text(printable(f"{copied}\n"))
    for text, error in _obstacles(tuning):
        yield paragraph(text, width)
        if error:
            traceback = textwrap.indent(f"{error.traceback.rstrip()}\n", "    ") if error.traceback else ""
            yield Text(printable(f"{traceback}  log: {short(error.log)}"))
        yield Text()
    if tuning.candidates:
        yield from table.draw(layouts(tuning), width, narrowest=NARROWEST)
        yield Text()


def _settings(best: Candidate) -> str:
    return " ".join(f"{key}={show(value)}" for key, value in best.settings.items())


def layouts(tuning: TuneResult, most: int = MOST_ROWS) -> table.Table:
    """Every layout that was verified, and of the others the fastest."""
    every = tuning.candidates
    rows = [one for place, one in enumerate(every) if one.cell or place < most]
    keys = list(_key_columns(rows))
    rates = list(map(_rate, rows))
    note = "samples/s counts loading the data." + (" ~ is a brief timing." if "~" in "".join(rates) else "")
    outcomes, colours = [one.outcome.replace("_", " ") for one in rows], [COLOURS.get(one.outcome, "") for one in rows]
    columns = [
        *keys[:2],
        Texts("micro-batch", [str(one.micro_batch) for one in rows], right=False, priority=2),
        *keys[2:],
        Texts("samples/s", rates, footnote=note),
        Texts("memory", [size(one.peak_memory_bytes) if one.peak_memory_bytes else "" for one in rows], priority=1),
        Texts("outcome", outcomes, right=False, styles=colours),
    ]
    more = f"... and {len(every) - len(rows)} more. tune.json has every one." if len(rows) < len(every) else None
    return table.Table([column for column in columns if any(column.texts)], more)


def _key_columns(rows: list[Candidate]) -> Iterator[Texts]:
    for key, value in rows[0].settings.items():
        if key in LAYOUT_KEYS or any(one.settings[key] != value for one in rows):
            yield Texts(KEYS[key].title or key, [show(one.settings[key]) for one in rows], right=False)


def _rate(candidate: Candidate) -> str:
    text = FORMATS["rate"](candidate.samples_per_second)
    return f"~{text}" if text and not candidate.cell else text


def _obstacles(tuning: TuneResult) -> Iterator[tuple[str, Failure | None]]:
    """Why layouts could not be used. Those that are too large are told only if nothing is left."""
    titles = OBSTACLES if tuning.best else OBSTACLES | {"too_large": "Too large"}
    to_beat = (tuning.best and tuning.best.samples_per_second) or 0

    def is_faster(candidate: Candidate) -> bool:
        return (candidate.samples_per_second or 0) > to_beat

    for outcome, title in titles.items():
        having = [one for one in tuning.candidates if one.outcome == outcome]
        if outcome == "passed_over":
            having = list(filter(is_faster, having))
        for some in _by_reason(having):
            if outcome == "too_large":
                some.sort(key=lambda one: (one.micro_batch, one.peak_memory_bytes or 0))
            if tuning.best and (faster := list(filter(is_faster, some))):
                yield _obstacle(f"{title}, though faster", faster)
            else:
                yield _obstacle(title, some)


def _by_reason(candidates: list[Candidate]) -> list[list[Candidate]]:
    """Those whose reasons read the same, but for the figures or a cause's evidence. tune.json has only the text."""
    alike: dict[str, list[Candidate]] = {}
    for one in candidates:
        reason = one.reason or ""
        names_a_cause = one.outcome == "rejected" and not reason.startswith("inconclusive")
        gist = reason.partition(":")[0] if names_a_cause else re.sub(r"[\d.%]|[KMG]iB", "", reason)
        alike.setdefault(gist, []).append(one)
    return list(alike.values())


def _obstacle(title: str, some: list[Candidate]) -> tuple[str, Failure | None]:
    reason = " ".join((some[0].reason or "").split())
    if len(reason) > LONGEST_REASON:
        reason = reason[:LONGEST_REASON] + "..."
    return f"{title}: {_named(some)}. {reason}", some[0].error


def _named(some: list[Candidate]) -> str:
    more = f"; and {len(some) - MOST_NAMED} more" if some[MOST_NAMED:] else ""
    return "; ".join(one.label for one in some[:MOST_NAMED]) + more


def _answer(tuning: TuneResult, with_times: bool = True) -> Iterator[str]:
    if not (best := tuning.best):
        yield f"No best layout. {tuning.why_no_best}"
        return
    ranks, steps = best.settings["world_size"], best.settings["accum_steps"]
    yield f"Best layout: {best.label}, at {FORMATS['rate'](best.samples_per_second)} samples/s. It is equivalent."
    is_even = ranks * steps * best.micro_batch == tuning.effective_batch
    memory = f", in {size(best.peak_memory_bytes)} for each rank" if best.peak_memory_bytes else ""
    yield (
        f"The batch of {tuning.effective_batch} runs as {counted(ranks, 'rank')} x {steps} "
        f"micro-batch{'es' if steps > 1 else ''} of {'' if is_even else 'up to '}{best.micro_batch}{memory}."
    )
    yield from _gains(tuning, best)
    if with_times and (parts := times(tuning)):
        yield f"Time of an update: {', '.join(text for _, _, text in parts)}."
    if tuning.compiling:
        yield _compiling(tuning.compiling)
    if tuning.tied_with:
        yield (
            f"Tied with: {_named(tuning.tied_with)}. The timings cannot tell them apart. Of those within {TIED:.0%} "
            "of the fastest, the simplest was taken."
        )
    yield from tuning.caveats


def _gains(tuning: TuneResult, best: Candidate) -> Iterator[str]:
    ranks = best.settings["world_size"]
    if _is_the_reference(best):
        yield "Gain: none. No layout was shown to be faster than one process in fp32."
    elif tuning.gain:
        too_large = any(one.outcome == "too_large" for one in filter(_is_the_reference, tuning.candidates))
        which = ", for which the whole batch is too large" if too_large else ""
        yield f"Gain: {tuning.gain:.2f} times the speed of one process in fp32{which}."
    if ranks > 1 and tuning.scaling_efficiency:
        is_uncompiled = best.settings["compile"] and tuning.compiling and tuning.compiling.speedup
        yield (
            f"Scaling efficiency: {tuning.scaling_efficiency:.0%} of {ranks} times one rank's speed in "
            f"{best.settings['amp']}{', both uncompiled' if is_uncompiled else ''}."
        )
    elif ranks > 1:
        yield "Scaling efficiency: unknown, since one rank could not run it."


def _is_the_reference(candidate: Candidate) -> bool:
    return all(value == KEYS[key].reference for key, value in candidate.settings.items())


def _compiling(found: Compiling) -> str:
    took = f"Compiling took {_duration(found.seconds)}"
    if found.speedup is None:
        return f"{took}, which is not in the timing."
    if found.pays_off_after is None:
        return f"{took} and gave {found.speedup:.2f} times the speed, so it was not shown to pay off."
    return (
        f"{took} and gave {found.speedup:.2f} times the speed, so it pays off after {found.pays_off_after:,} updates."
    )


def _duration(seconds: float) -> str:
    return f"{number(seconds, 3)} s" if seconds >= 1 else f"{number(round(1000 * seconds, 2), 3)} ms"
