"""What `compare` prints: a section for each kind of change between two sweeps."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from rich.text import Text

from sweepgrad.analysis import seeds
from sweepgrad.folder import provenance
from sweepgrad.report import columns, formats, text
from sweepgrad.report.matching import Matched, Pair, settings_changed
from sweepgrad.results import CellResult, Results
from sweepgrad.spec.values import counted, printable, show

# Two launches of one sweep differ by more than the updates of one launch do, which is all that `speed_error` sees.
SPEED_NOISE = 0.15
MEMORY_NOISE = 0.02
ONE_LAUNCH = (
    f"Changes under {SPEED_NOISE:.0%} or three standard errors are left out. Each cell was timed in one launch, and "
    "other load on the machine can do as much as any of these: run both again before you rely on one."
)
MOST_VALUES = 4
NOT_A_CHANGE = ("started_at", "slurm_job", "also_ran")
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


def _indented(words: str, width: int) -> Iterator[Text]:
    return (Text("  ") + line for line in text.paragraph(words, width - 2).split())


def _origin(results: Results) -> str:
    found, parts = results.provenance, [counted(len(results.cells), "cell")]
    if unfinished := sum(cell.verdict is None for cell in results.cells):
        parts.append(f"{unfinished} not finished")
    parts += [f"at {provenance.revision(found)}"] if found else []
    parts += [f"but {found['also_ran']}"] if found.get("also_ran") else []
    parts += [f"started {found['started_at']}"] if found.get("started_at") else []
    return ", ".join(parts)


def _provenance(matched: Matched) -> Section:
    old, new = matched.old.provenance, matched.new.provenance
    if unknown := [name for name, found in (("A", old), ("B", new)) if not found]:
        return Section("Provenance", f"not recorded for {' or '.join(unknown)}.")

    def shown(found: dict[str, Any], name: str) -> str:
        return "none" if found.get(name) is None else show(found[name])[: 10 if name == "git_commit" else None]

    names = [name for name in old | new if old.get(name) != new.get(name) and name not in NOT_A_CHANGE]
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
        return ", ".join(shown[:MOST_VALUES] + ["..."] * bool(shown[MOST_VALUES:]))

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
    return f"{cell.verdict}: {causes}" if causes else cell.verdict or "not finished"


def _verdicts(matched: Matched) -> Section:
    pairs = matched.references + matched.pairs
    changed = sorted((p for p in pairs if _outcome(p.old) != _outcome(p.new)), key=lambda pair: not pair.got_worse)
    if not changed:
        return Section("Verdicts", "the same, with the same causes.")
    rows = tuple([pair.label, _outcome(pair.old), _outcome(pair.new), "worse" * pair.got_worse] for pair in changed)
    news: dict[str, str] = {}
    for pair in changed:
        if (error := pair.new.error) and not pair.old.error:
            news.setdefault(error.signature, f"New error: {error.exception.splitlines()[0]} [{pair.label}]")
        for cause in pair.new.causes:
            if all(cause.id != known.id for known in pair.old.causes):
                news.setdefault(cause.id, f"New, {cause.id}: {cause.evidence} [{pair.label}]")
    summary = f"{len(changed)} changed, {len(matched.worse) or 'none'} for the worse."
    return Section("Verdicts", summary, ("cell", "A", "B", ""), rows, tuple(news.values())[: text.MOST_FINDINGS])


def _over_seeds(matched: Matched) -> list[tuple[seeds.Setting, seeds.Setting]]:
    """Each setting's cells in A and in B: those with a seed that both have results for."""
    pairs = [pair for pair in matched.pairs if pair.old.metrics and pair.new.metrics]
    old, new = (
        seeds.settings(replace(matched.new, cells=cells))
        for cells in (
            [replace(pair.old, keys=pair.keys, label=pair.label) for pair in pairs],
            [replace(pair.new, keys=pair.keys, label=pair.label) for pair in pairs],
        )
    )
    return list(zip(old, new, strict=True))


def _metrics(matched: Matched) -> Section:
    old, new = (
        dict.fromkeys(name for cell in cells for name in cell.metrics)
        for cells in ([pair.old for pair in matched.pairs], [pair.new for pair in matched.pairs])
    )
    notes = [
        f"Only {side} has {', '.join(names)}."
        for side, names in (("A", [n for n in old if n not in new]), ("B", [n for n in new if n not in old]))
        if names
    ]
    compared = [
        (name, *both)
        for both in _over_seeds(matched)
        for name in old
        if all(name in cell.metrics for setting in both for cell in setting.cells)
    ]
    found = sorted(filter(None, (_metric(*one) for one in compared)), key=lambda change: -change[0])
    rows = tuple(row for _, row in found)
    if any(row[-1] == "one seed" for row in rows):
        notes.append(
            "With one seed, a change cannot be told from chance: any change to a training moves its metrics a little. "
            "Run both with seed=0,1,2."
        )
    if any("noise" in row[-1] for row in rows):
        notes.append("Figures are means over the seeds that both have, held against their spread by a t-test at 5%.")
    for side, best in (("A", matched.old.best), ("B", matched.new.best)):
        notes += [f"Best in {side}: {best.label}, with {best.metric} {formats.number(best.mean)}."] if best else []
    summary = f"{len(rows)} of {len(compared)} changed." if rows else "the same, but for rounding."
    heads = ("cell", "metric", "A", "B", "B - A", "")
    return Section("Held-out metrics", summary if compared else "none to compare.", heads, rows, tuple(notes))


def _metric(name: str, old: seeds.Setting, new: seeds.Setting) -> tuple[float, Row] | None:
    """Its relative size and its row, if it changed."""

    def shown(setting: seeds.Setting) -> str:
        mean, std = formats.metric({name: setting.mean(name)}, name), setting.std(name)
        return mean if std is None else f"{mean} +- {formats.number(std, 2)}"

    label, before, after = new.label, old.mean(name), new.mean(name)
    if before is None or after is None:
        return None if before == after else (math.inf, [label, name, shown(old), shown(new), "", "not finite"])
    if math.isclose(before, after, rel_tol=seeds.ROUNDING):
        return None
    within = seeds.within_noise(old.values(name), new.values(name))
    words = "one seed" if within is None else "within the noise" if within else "beyond the noise"
    size = abs(after - before) / max(abs(before), abs(after)) + (within is False) * 2
    return size, [label, name, shown(old), shown(new), f"{after - before:+.3g}", words]


def _both_have(matched: Matched, field: str) -> list[tuple[Pair, float, float]]:
    """The largest change first."""
    found = [(pair, getattr(pair.old, field), getattr(pair.new, field)) for pair in matched.pairs]
    return sorted((one for one in found if one[1] and one[2]), key=lambda one: -abs(math.log(one[2] / one[1])))


def _hardware(cell: CellResult) -> str | None:
    return (cell.provenance or {}).get("cpu", "CPU") if cell.hardware == "CPU" else cell.hardware


def _about_machines(pairs: list[Pair]) -> list[str]:
    both = dict.fromkeys((_hardware(pair.old), _hardware(pair.new)) for pair in pairs if _on_other_hardware(pair))
    notes = [
        f"A ran on {old} and B on {new}, so this does not show what the code or a setting did." for old, new in both
    ]
    if not all(pair.old.provenance and pair.new.provenance for pair in pairs):
        notes.append("The machine was not recorded for both, so it may have been another.")
    elif not both and any((p.old.provenance or {}).get("host") != (p.new.provenance or {}).get("host") for p in pairs):
        notes.append("The cells ran on other hosts of the same kind, which may differ in speed.")
    return notes


def _on_other_hardware(pair: Pair) -> bool:
    if pair.old.provenance and pair.new.provenance:
        return _hardware(pair.old) != _hardware(pair.new)
    return None not in (kinds := {pair.old.hardware, pair.new.hardware}) and len(kinds) > 1


def _speed(matched: Matched) -> Section:
    timed, rows, caveats = _both_have(matched, "samples_per_second"), [], []
    if not timed:
        return Section("Speed", "not measured in both.")
    for pair, old, new in timed:
        noise = max(SPEED_NOISE, 3 * math.hypot(pair.old.speed_error or 0, pair.new.speed_error or 0))
        own = [cell.timing_caveat for cell in (pair.old, pair.new) if cell.timing_caveat]
        caveats += own
        if max(old, new) / min(old, new) > 1 + noise:
            words = "other hardware" if _on_other_hardware(pair) else "not representative" if own else ""
            rows.append([pair.label, *map(formats.FORMATS["rate"], (old, new)), f"{new / old - 1:+.0%}", words])
    median = statistics.median(new / old - 1 for _, old, new in timed)
    summary = (
        f"{len(rows) or 'none'} of {len(timed)} differ by more than their timing varies; the median is {median:+.0%}."
    )
    notes = _about_machines([pair for pair, *_ in timed])
    notes += [f"Some timings are not representative: {'; '.join(list(dict.fromkeys(caveats))[:3])}."] * bool(caveats)
    notes += [ONE_LAUNCH] * bool(rows)
    return Section("Speed", summary, ("cell", "A, samples/s", "B", "change", ""), tuple(rows), tuple(notes))


def _memory(matched: Matched) -> Section:
    measured, rows = _both_have(matched, "peak_memory_bytes"), []
    if not measured:
        return Section("Memory", "not measured in both.")
    for pair, old, new in measured:
        if abs(new / old - 1) > MEMORY_NOISE:
            devices = {cell.config.get("device") for cell in (pair.old, pair.new)}
            is_rough = devices == {"cpu"} and bool(pair.old.config.get("script"))
            words = "other hardware" if len(devices) > 1 else "rough: the whole process" if is_rough else ""
            rows.append([pair.label, formats.size(int(old)), formats.size(int(new)), f"{new / old - 1:+.0%}", words])
    summary = f"{len(rows) or 'none'} of {len(measured)} changed by more than {MEMORY_NOISE:.0%}."
    return Section("Memory", summary, ("cell", "A, peak", "B", "change", ""), tuple(rows))
