"""From a search's measurements to its answer."""

import math
from collections.abc import Iterator
from pathlib import Path

from sweepgrad.analysis.tuning import Candidate, Compiling, Outcome, TuneResult
from sweepgrad.results import CellResult, Config
from sweepgrad.spec.values import show
from sweepgrad.tuning.noise import PARTS, Contention
from sweepgrad.tuning.search import LayoutSearch, is_ahead, rate
from sweepgrad.tuning.space import Layout

NOISY = 0.05  # a relative standard error at which layouts a seventh apart are tied


def conclude(search: LayoutSearch, folder: Path) -> TuneResult:
    best, space = search.best(), search.space
    tried = [*search.verified, *(layout for layout in search.timed if layout not in search.verified)]
    candidates = [_candidate(search, layout, best) for layout in tried]
    candidates.sort(key=lambda candidate: -(candidate.samples_per_second or 0))
    common = (folder, space.base.effective_batch, space.memory_limit, candidates)
    if best is None:
        return TuneResult(*common, why_no_best=_why_none(search, candidates))
    cell, reference, script = search.timing(best), search.timing(Layout()), space.script
    return TuneResult(
        *common,
        command=script.command(space.cell(best))
        if script
        else cell.command.replace(" hydra.launcher.cells_at_once=1", ""),
        of_a_script=script is not None,
        gain=rate(cell) / rate(reference) if reference.samples_per_second else None,
        scaling_efficiency=_efficiency(search, best),
        seconds={part: spent for part in PARTS if (spent := getattr(cell, f"{part}_seconds")) is not None},
        compiling=_compiling(search, best),
        caveats=list(_caveats(search, best)),
    )


def _label(layout: Layout) -> str:
    """Its ranks and precision, and the other keys where they are not the reference's."""
    own = layout._asdict().items()
    named = ((key, value) for key, value in own if key in ("world_size", "amp") or value != getattr(Layout(), key))
    return " ".join(f"{key}={show(value)}" for key, value in named)


def _candidate(search: LayoutSearch, layout: Layout, best: Layout | None) -> Candidate:
    verified = search.timing(layout) if layout in search.verified else None
    cell = verified or search.timed[layout]
    outcome, reason = search.obstacle(layout) or (_placing(search, layout, best), None)
    ran = bool(cell.samples_per_second) and cell.config["accum_steps"] == layout.accum_steps
    return Candidate(
        label=_label(layout),
        settings=Config(layout._asdict()),
        micro_batch=search.space.cell(layout).largest_piece,
        outcome=outcome,
        reason=reason,
        samples_per_second=rate(cell) if ran else None,
        peak_memory_bytes=cell.peak_memory_bytes if ran else None,
        cell=verified.id if verified else None,
        error=cell.error,
    )


def _placing(search: LayoutSearch, layout: Layout, best: Layout | None) -> Outcome:
    if layout not in search.verified:
        return "not_verified"
    if not (best and search.space.holds(layout)):
        return "for_comparison"
    return "best" if layout == best else "slower" if is_ahead(search.timing(best), search.timing(layout)) else "tied"


def _why_none(search: LayoutSearch, candidates: list[Candidate]) -> str:
    if search.lacks_a_reference:
        verdict = search.verified[Layout()].verdict
        return f"The single-process reference has the verdict {verdict}, so no layout can be verified against it."
    outcomes = {candidate.outcome for candidate in candidates} - {"skipped", "for_comparison"}
    if outcomes == {"too_large"}:
        advice = "Raise memory_limit, or allow" if search.space.memory_limit else "Allow"
        return f"Every layout that was tried is too large. {advice} more ranks or smaller micro-batches."
    if "rejected" in outcomes:
        return "No layout that fits was shown to train as one process does. Mend the cause, or allow other values."
    return "No layout could run."


def _efficiency(search: LayoutSearch, best: Layout) -> float | None:
    """Compiling one rank only for this figure is not worth its time, so it is that of the uncompiled layout."""
    own = search.space.uncompiled(best)
    alone = search.on_one_rank(own)
    if not _has_a_speed(search, alone):
        return None
    return rate(search.timing(own)) / (own.world_size * rate(search.timing(alone)))


def _has_a_speed(search: LayoutSearch, layout: Layout) -> bool:
    return layout in search.verified and bool(search.verified[layout].samples_per_second)


def _compiling(search: LayoutSearch, best: Layout) -> Compiling | None:
    for layout in [best, *search.standings()]:
        cell, uncompiled = search.timing(layout), layout._replace(compile=False)
        if not layout.compile or cell.compile_seconds is None:
            continue
        if not _has_a_speed(search, uncompiled):
            return Compiling(cell.compile_seconds, None, None)
        eager = search.timing(uncompiled)
        saved = _update_seconds(eager) - _update_seconds(cell)
        updates = math.ceil(cell.compile_seconds / saved) if is_ahead(cell, eager) else None
        return Compiling(cell.compile_seconds, rate(cell) / rate(eager), updates)
    return None


def _update_seconds(cell: CellResult) -> float:
    return (cell.effective_batch or 0) / rate(cell)


def _caveats(search: LayoutSearch, best: Layout) -> Iterator[str]:
    """What keeps the timings from telling layouts apart."""
    if (typed := search.space.typed) and (as_typed := search.verified.get(typed)) and as_typed.verdict != "equivalent":
        why = ", ".join(cause.id for cause in as_typed.causes) or as_typed.verdict
        yield (
            f"Your own layout is not equivalent ({why}), so this one may train otherwise than your command does. "
            "Audit your command first."
        )
    if search.space.script and (edits := search.space.script.edits(search.space.cell(best))):
        yield f"The command alone does not make this layout. {edits}"
    compared = [search.timing(layout) for layout in search.standings()]
    shared, crowded = _contention(search, compared)
    if shared:
        yield (
            f"{'; '.join(shared)}. These timings cannot tell how such layouts compare where each rank has its own core "
            "or GPU: run the search there."
        )
    if crowded:
        yield (
            f"Around these runs {crowded}, which slows some layouts more than others, so the timings cannot tell "
            "them apart. Search again on an idle machine, into a new folder."
        )
    own = (search.timing(best).timing_caveat or "").split("; ")
    if unsaid := [caveat for caveat in own if caveat and caveat not in shared]:
        yield f"About the best layout's timing: {'; '.join(unsaid)}."
    error = max(cell.speed_error or 0.0 for cell in compared)
    if len(compared) > 1 and not crowded and error > NOISY:
        yield (
            f"The timings are uncertain by up to {error:.0%}, so they cannot tell close layouts apart. Use a machine "
            "that does nothing else, or more steps."
        )
    if overtaken := _overtaken(search, best):
        yield (
            f"The brief timings put {_label(overtaken)} ahead, and the full ones behind, so timings here may "
            "not repeat."
        )


def _contention(search: LayoutSearch, compared: list[CellResult]) -> tuple[list[str], str | None]:
    """Each way in which ranks shared cores or GPUs, and the first load of other programs that was seen."""
    # One rank cannot share with itself, and its brief timing is marked only for its neighbours.
    dropped = [cell for layout, cell in search.timed.items() if layout not in search.verified and layout.world_size > 1]
    every = [search.contention.get(cell.id, Contention()) for cell in compared + dropped]
    shared = list(dict.fromkeys(one.own_ranks for one in every if one.own_ranks))
    return shared, next((one.other_programs for one in every if one.other_programs), None)


def _overtaken(search: LayoutSearch, best: Layout) -> Layout | None:
    """A layout that was ahead of the best in the brief timings, and is behind it in the full ones."""
    for layout in search.standings():
        led = layout in search.timed and best in search.timed and is_ahead(search.timed[layout], search.timed[best])
        if led and is_ahead(search.timing(best), search.timing(layout)):
            return layout
    return None
