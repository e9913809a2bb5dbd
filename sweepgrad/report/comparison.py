"""What `compare` prints: a section for each kind of change between two sweeps."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rich.text import Text

from sweepgrad.analysis import changes, seeds
from sweepgrad.analysis.changes import MEMORY_NOISE, SPEED_NOISE, MetricChange
from sweepgrad.analysis.matching import Matched, Pair, settings_changed
from sweepgrad.folder import provenance
from sweepgrad.report import columns, formats, text, two_commands
from sweepgrad.results import CellResult, SweepResult
from sweepgrad.spec.values import counted, printable, show, size

ONE_LAUNCH = (
    f"Changes under {SPEED_NOISE:.0%} or three standard errors are left out. Each cell was timed in one launch, and "
    "other load on the machine can do as much as any of these: run both again before you rely on one."
)
MOST_VALUES = 4  # of one setting, in a row
MOST_CAVEATS = 3
NOISE_WORDS = {None: "one seed", True: "within the noise", False: "beyond the noise"}
Row = list[str]


@dataclass(frozen=True)
class Section:
    title: str
    summary: str
    heads: tuple[str, ...] = ()
    rows: tuple[Row, ...] = ()
    notes: tuple[str, ...] = ()


def lines(matched: Matched, width: int, most_rows: int | None) -> Iterator[Text]:
    for name, results in (("A", matched.old), ("B", matched.new)):
        yield Text(printable(f"{name}: {formats.short(results.dir)}"), "bold")
        yield from _indented(_origin(results), width)
    if matched.old.dir == matched.new.dir:
        yield Text("A and B are the same sweep.")
    sections = [_provenance(matched), _settings(matched), _cells(matched)]
    if matched.pairs:
        sections += [_verdicts(matched), _metrics(matched), _speed(matched), _memory(matched)]
    for section in sections:
        yield Text()
        yield Text.assemble((f"{section.title}: ", "bold"), printable(section.summary))
        if rows := section.rows[:most_rows]:
            table = [columns.Texts(head, [row[at] for row in rows], False) for at, head in enumerate(section.heads)]
            table = [column for column in table if any(column.texts)]
            yield from (Text("  ") + line for line in columns.draw(table))
        if hidden := len(section.rows) - len(rows):
            yield Text(f"  ... and {hidden} more, which --all shows.", "dim")
        for note in section.notes:
            yield from _indented(note, width)
    if warning := two_commands.not_held_against([*matched.old.cells, *matched.new.cells]):
        yield Text()
        yield text.paragraph(warning, width)


def _indented(words: str, width: int) -> Iterator[Text]:
    return (Text("  ") + line for line in text.paragraph(words, width - 2).split())


def _origin(results: SweepResult) -> str:
    found, parts = results.provenance, [counted(len(results.cells), "cell")]
    if unfinished := sum(cell.verdict is None for cell in results.cells):
        parts.append(f"{unfinished} not finished")
    if found:
        parts.append(f"at {provenance.revision(found)}")
    if found.get("also_ran"):
        parts.append(f"but {found['also_ran']}")
    if found.get("started_at"):
        parts.append(f"started {found['started_at']}")
    return ", ".join(parts)


def _provenance(matched: Matched) -> Section:
    old, new = matched.old.provenance, matched.new.provenance
    if unknown := [name for name, found in (("A", old), ("B", new)) if not found]:
        return Section("Provenance", f"not recorded for {' or '.join(unknown)}.")

    def shown(found: dict[str, Any], name: str) -> str:
        if found.get(name) is None:
            return "none"
        return found[name][: provenance.SHORT_COMMIT] if name == "git_commit" else show(found[name])

    names = changes.provenance_changed(matched)
    notes = []
    if old.get("code_hash") == new.get("code_hash") and any(name.startswith("git_") for name in names):
        notes.append("The task or script, and your modules that it imports, are the same in both.")
    if old.get("git_dirty") or new.get("git_dirty"):
        notes.append("There were uncommitted changes, so the commits do not say all that ran.")
    rows = tuple([name, shown(old, name), shown(new, name)] for name in names)
    summary = f"{counted(len(rows), 'difference')}." if rows else "the same."
    return Section("Provenance", summary, ("", "A", "B"), rows, tuple(notes))


def _settings(matched: Matched) -> Section:
    def listed(values: list[Any]) -> str:
        shown = ["not set" if value is None else show(value) for value in values]
        return ", ".join(shown[:MOST_VALUES]) + (", ..." if len(shown) > MOST_VALUES else "")

    rows = tuple([name, listed(old), listed(new)] for name, (old, new) in settings_changed(matched).items())
    besides = ", apart from the axes" if matched.keys else ""
    summary = f"{counted(len(rows), 'difference') if rows else 'the same'}{besides}."
    return Section("Settings", summary, ("key", "A", "B"), rows)


def _cells(matched: Matched) -> Section:
    sides = {"A": matched.only_old, "B": matched.only_new}
    counts = [f"{len(matched.pairs)} in both", *(f"{len(some)} only in {name}" for name, some in sides.items() if some)]
    rows = tuple([name, cell.label, _outcome(cell)] for name, cells in sides.items() for cell in cells)
    notes = () if matched.pairs else ("No cell is in both, so no verdict or figure is compared.",)
    by = f", matched by {', '.join(matched.keys)}" if matched.keys else ""
    return Section("Cells", f"{', '.join(counts)}{by}.", ("only in", "cell", "verdict"), rows, notes)


def _outcome(cell: CellResult) -> str:
    causes = ", ".join(cause.id for cause in cell.causes)
    text = f"{cell.verdict}: {causes}" if causes else cell.verdict or "not finished"
    return f"{text}, diverged" if cell.divergence else text


def _verdicts(matched: Matched) -> Section:
    changed = changes.verdicts_changed(matched)
    if not changed:
        return Section("Verdicts", "the same, with the same causes.")
    rows = tuple(
        [pair.label, _outcome(pair.old), _outcome(pair.new), "worse" if pair.got_worse else ""] for pair in changed
    )
    news: dict[str, str] = {}
    for pair in changed:
        if (error := pair.new.error) and not pair.old.error:
            news.setdefault(error.signature, f"New error: {error.exception.splitlines()[0]} [{pair.label}]")
        for cause in pair.new.causes:
            if all(cause.id != known.id for known in pair.old.causes):
                news.setdefault(cause.id, f"New, {cause.id}: {cause.evidence} [{pair.label}]")
    summary = f"{len(changed)} changed, {len(matched.worse) or 'none'} for the worse."
    return Section("Verdicts", summary, ("cell", "A", "B", ""), rows, tuple(news.values())[: text.MOST_FINDINGS])


def _metrics(matched: Matched) -> Section:
    compared = changes.metrics(matched)
    changed = sorted((one for one in compared if one.is_a_change), key=lambda one: one.importance, reverse=True)
    if not compared:
        summary = "none to compare."
    elif not changed:
        summary = "the same, but for rounding."
    else:
        summary = f"{len(changed)} of {len(compared)} changed."
    heads, rows = ("cell", "metric", "A", "B", "B - A", ""), tuple(map(_metric_row, changed))
    return Section("Held-out metrics", summary, heads, rows, tuple(_about_metrics(matched, changed)))


def _about_metrics(matched: Matched, changed: list[MetricChange]) -> Iterator[str]:
    old, new = changes.metric_names(matched)
    for side, own, others in (("A", old, new), ("B", new, old)):
        if only := [name for name in own if name not in others]:
            yield f"Only {side} has {', '.join(only)}."
    within_noise = {change.within_noise for change in changed if change.difference is not None}
    if None in within_noise:
        yield (
            "With one seed, a change cannot be told from chance: any change to a training moves its metrics a little. "
            "Run both with seed=0,1,2."
        )
    if within_noise - {None}:
        yield "Figures are means over the seeds that both have, held against their spread by a t-test at 5%."
    for side, best in (("A", matched.old.best), ("B", matched.new.best)):
        if best:
            yield f"Best in {side}: {best.label}, with {best.metric} {formats.number(best.mean)}."


def _metric_row(change: MetricChange) -> Row:
    name = change.metric

    def shown(setting: seeds.SeedRuns) -> str:
        mean, std = formats.metric({name: setting.mean(name)}, name), setting.std(name)
        return mean if std is None else f"{mean} +- {formats.number(std, 2)}"

    row = [change.new.label, name, shown(change.old), shown(change.new)]
    if change.difference is None:
        return [*row, "", "not finite"]
    return [*row, f"{change.difference:+.3g}", NOISE_WORDS[change.within_noise]]


def _about_machines(pairs: list[Pair]) -> Iterator[str]:
    moved = [pair for pair in pairs if changes.on_other_hardware(pair)]
    for old, new in dict.fromkeys((changes.hardware(pair.old), changes.hardware(pair.new)) for pair in moved):
        yield f"A ran on {old} and B on {new}, so this does not show what the code or a setting did."
    if not all(pair.old.provenance and pair.new.provenance for pair in pairs):
        yield "The machine was not recorded for both, so it may have been another."
    elif not moved and any(map(changes.on_other_hosts, pairs)):
        yield "The cells ran on other hosts of the same kind, which may differ in speed."


def _speed(matched: Matched) -> Section:
    timed, rows, caveats = changes.speeds(matched), [], []
    if not timed:
        return Section("Speed", "not measured in both.")
    for change in timed:
        pair = change.pair
        own = [cell.timing_caveat for cell in (pair.old, pair.new) if cell.timing_caveat]
        caveats += own
        if change.beyond_noise:
            words = "other hardware" if changes.on_other_hardware(pair) else "not representative" if own else ""
            rates = map(formats.FORMATS["rate"], (change.old, change.new))
            rows.append([pair.label, *rates, f"{change.relative:+.0%}", words])
    median = statistics.median(change.relative for change in timed)
    summary = (
        f"{len(rows) or 'none'} of {len(timed)} differ by more than their timing varies; the median is {median:+.0%}."
    )
    notes = list(_about_machines([change.pair for change in timed]))
    if caveats:
        notes.append(f"Some timings are not representative: {'; '.join(list(dict.fromkeys(caveats))[:MOST_CAVEATS])}.")
    if rows:
        notes.append(ONE_LAUNCH)
    return Section("Speed", summary, ("cell", "A, samples/s", "B", "change", ""), tuple(rows), tuple(notes))


def _memory(matched: Matched) -> Section:
    measured, rows = changes.memories(matched), []
    if not measured:
        return Section("Memory", "not measured in both.")
    for change in measured:
        if change.beyond_noise:
            pair = change.pair
            devices = {cell.config.get("device") for cell in (pair.old, pair.new)}
            is_rough = devices == {"cpu"} and bool(pair.old.config.get("script"))
            words = "other hardware" if len(devices) > 1 else "rough: the whole process" if is_rough else ""
            sizes = size(int(change.old)), size(int(change.new))
            rows.append([pair.label, *sizes, f"{change.relative:+.0%}", words])
    summary = f"{len(rows) or 'none'} of {len(measured)} changed by more than {MEMORY_NOISE:.0%}."
    return Section("Memory", summary, ("cell", "A, peak", "B", "change", ""), tuple(rows))
