"""A plain answer to a sweep's `question`. It is put together from what was measured, and knows no experiment."""

import math
from collections.abc import Iterator

from sweepgrad.analysis.best import deliberate_faults
from sweepgrad.folder.history import History
from sweepgrad.folder.store import Store
from sweepgrad.report import findings, formats, search, words
from sweepgrad.report.coverage import where
from sweepgrad.results import CellResult, SweepResult, unique
from sweepgrad.spec.cell import KEYS
from sweepgrad.spec.values import counted, show

MOST_REMEDIES, MOST_CAUSES, MOST_METRICS = 5, 5, 2
CLOSE = 0.01  # Figures that differ by a smaller share are told as the same.
MORE_EXAMPLES = 1.1  # From this factor on, it is said that a remedy trained on more examples.
Fault = tuple[str, str]  # a key, and its value that is wrong on purpose
# What the right values do, for the keys that also have wrong ones. It is said only of cells that were equivalent.
RIGHT = {
    ("clip", "after_sync"): "clip once per update, after the last backward, the all-reduce and any unscale_",
    ("sync", "last"): "all-reduce in the last micro-batch only",
    ("sync", "every"): "all-reduce in every micro-batch",
    ("loss_norm", "count"): "weigh each micro-batch's loss by its share of the update, once",
    ("metrics", "gathered"): "add up each metric's sums and counts over all ranks before dividing",
}


def answer(results: SweepResult) -> list[str]:
    """Paragraphs; none unless the sweep has a question."""
    if not results.question:
        return []
    cells = unique(results.cells)
    judged = [cell for cell in cells if cell.verdict in ("equivalent", "differs")]
    faults = list(dict.fromkeys(fault for cell in judged for fault in deliberate_faults(cell)))
    unplanned = _unplanned_causes(judged)
    wrong = [text for cause in unplanned[:MOST_CAUSES] for text in _on_a_cause(cause, judged, results)]
    wrong += [_on_a_fault(fault, judged, set(unplanned), results) for fault in faults]
    right = [_on_what_is_right(judged, faults, results)]
    # One fault is itself the answer, while among many the reader first wants to know the right way.
    parts = [search.best(results), *(wrong + right if len(faults) < 2 else right + wrong), _on_the_rest(cells)]
    if diverged := [cell for cell in cells if cell.divergence]:
        parts.append(f"{counted(len(diverged), 'cell')} ({where(diverged, results)}) diverged.")
    return list(filter(None, parts))


def _causes(cell: CellResult) -> list[str]:
    return [cause.id for cause in cell.causes]


def _unplanned_causes(cells: list[CellResult]) -> list[str]:
    """Those that were found with no deliberate fault at work."""
    return list(dict.fromkeys(cause for cell in cells if not deliberate_faults(cell) for cause in _causes(cell)))


def _reference(cell: CellResult, results: SweepResult) -> CellResult | None:
    return next((other for other in results.references if other.id == cell.reference and other.metrics), None)


def _clearest(cells: list[CellResult]) -> CellResult:
    """The one that shows its cause best: alone, and in the most pieces."""
    return min(cells, key=lambda cell: (len(cell.causes), -cell.config["world_size"] * cell.config["accum_steps"]))


def _shown_metrics(cell: CellResult, results: SweepResult) -> list[str]:
    return [name for name in findings.metric_names(results) if name in cell.metrics][:MOST_METRICS]


def _outcome(cell: CellResult, results: SweepResult) -> str | None:
    reference, names = _reference(cell, results), _shown_metrics(cell, results)
    own = " and ".join(f"{words.metric_title(results, name)} {formats.metric(cell.metrics, name)}" for name in names)
    if not (own and reference):
        return own or None
    return f"{own}, where one process gets {' and '.join(formats.metric(reference.metrics, name) for name in names)}"


def _on_what_is_right(cells: list[CellResult], faults: list[Fault], results: SweepResult) -> str | None:
    fine = [cell for cell in cells if cell.verdict == "equivalent" and not deliberate_faults(cell)]
    if not (compared := [cell for cell in fine if not cell.is_reference]):
        if cells and all(cell.is_reference for cell in cells) and not results.best:
            return "Each cell that was judged is one plain process, so no other layout was compared with one."
        return None
    if all(cell.verdict == "equivalent" for cell in cells):
        opening = "No layout is to blame" if any(cell.divergence for cell in cells) else "Nothing went wrong here"
        return f"{opening}: {_these(cells, results)} as one process does."
    advice = list(_right_ways(faults, compared))
    if not advice:
        return f"{_these(fine, results)} as one process does."
    return f"What works: {'; '.join(advice)}. Done so, {_these(fine, results)} as one process does."


def _right_ways(faults: list[Fault], equivalent: list[CellResult]) -> Iterator[str]:
    """For each key that was given a wrong value, what its values in the equivalent cells do."""
    for key in dict.fromkeys(key for key, _ in faults):
        used = dict.fromkeys(cell.config[key] for cell in equivalent)
        if ways := [f"{RIGHT[key, value]} ({key}={value})" for value in used if (key, value) in RIGHT]:
            yield " or ".join(ways)


def _these(cells: list[CellResult], results: SweepResult) -> str:
    if len(cells) == len(unique(results.cells)):
        return "every cell trains"
    return f"{counted(len(cells), 'cell')} ({where(cells, results)}) {'trains' if len(cells) == 1 else 'train'}"


def _on_a_fault(fault: Fault, cells: list[CellResult], unplanned: set[str], results: SweepResult) -> str:
    name = f"{fault[0]}={fault[1]} ({KEYS[fault[0]].faults[fault[1]].partition('. ')[0].replace('`', '')})"
    having = [cell for cell in cells if fault in deliberate_faults(cell)]
    alone = [cell for cell in having if len(deliberate_faults(cell)) == 1]
    harmed = [cell for cell in alone or having if set(_causes(cell)) - unplanned]
    if not harmed:
        if any(cell.causes for cell in alone or having):
            return f"{name} showed no cause beyond those that cells without it have."
        return f"{name} changed nothing in these layouts."
    cell = _clearest(harmed)
    if not alone:
        return f"{name} was tried only together with other faults, so its own effect was not measured."
    is_a_bug = any(cause.kind == "bug" for cause in cell.causes)
    sentences = [f"{name} {'goes wrong' if is_a_bug else 'changes the training'}{_harmless(alone, harmed)}."]
    if figures := [text for text in (_gradient_error(cell, fault), _outcome(cell, results)) if text]:
        sentences.append(f"With {cell.label} it gives {', and '.join(figures)}.")
    if also := [cause for cause in _causes(cell) if cause in unplanned]:
        sentences.append(f"Those figures also hold the effect of {', '.join(also)}.")
    if _causes(cell) == ["metric_mismatch"]:
        sentences.append("No fault was found in the training itself: the numbers are miscounted.")
    return " ".join([*sentences, *_on_the_clip(cell, cells, results)])


def _gradient_error(cell: CellResult, fault: Fault) -> str | None:
    """None if the error that decided its verdict is not the gradient's."""
    error = cell.grad_error
    if not error or not any(check.name == "gradient" and check.error == error for check in cell.checks):
        return None
    when = " when max_norm is low enough for the clip to fire" if fault[0] == "clip" else ""
    return f"a gradient that is {formats.number(100 * error, 3)}% off{when}"


def _harmless(alone: list[CellResult], harmed: list[CellResult]) -> str:
    """The value of a key with which the fault could not act."""
    fine = [cell for cell in alone if cell.verdict == "equivalent"]
    if not fine:
        return ""
    for key in fine[0].keys:
        own = dict.fromkeys(show(cell.keys[key]) for cell in fine)
        if not any(show(cell.keys[key]) in own for cell in harmed):
            return f", though not with {key}={','.join(own)}"
    return f" in {len(harmed)} of {len(alone)} cells"


def _on_the_clip(cell: CellResult, cells: list[CellResult], results: SweepResult) -> Iterator[str]:
    if cell.config["clip"] == "none" or cell.config["script"] or not (reference := _reference(cell, results)):
        return
    if cell.clipped_steps != reference.clipped_steps:
        yield (
            f"The clip fired in {cell.clipped_steps} of {cell.config['steps']} updates, against "
            f"{reference.clipped_steps} in one process."
        )
    unclipped = [other.metrics for other in cells if other.keys == cell.keys | {"clip": "none"}]
    if cell.clipped_steps == 0 and cell.metrics and cell.metrics in unclipped:
        yield "At this max_norm the clip never fires there, and clip=none gives the same numbers."
    rows = History(Store(results.dir).cell(cell.id).history_file).rows()
    largest, limit = max((row.get("grad_norm_clipped") or 0.0 for row in rows), default=0.0), cell.config["max_norm"]
    if largest > (1 + CLOSE) * limit:
        yield f"The optimizer got gradients of norm up to {largest:.3g}, though max_norm is {limit:g}."


def _on_a_cause(id: str, cells: list[CellResult], results: SweepResult) -> Iterator[str]:
    """What it is and what it cost, and how the other cells of the same layout fared."""
    having = [cell for cell in cells if id in _causes(cell) and not deliberate_faults(cell)]
    cell = _clearest([other for other in having if other.reference == having[0].reference])
    cause, outcome = next(cause for cause in cell.causes if cause.id == id), _outcome(cell, results)
    yield f"The cause is {id}. With {cell.label}, {cause.evidence}." + (f" That gives {outcome}." if outcome else "")
    layout = ("world_size", "accum_steps", "amp", "seed", "task", "script")
    others = [
        other
        for other in cells
        if other is not cell
        and not deliberate_faults(other)
        and all(other.config[key] == cell.config[key] for key in layout)
    ]
    for other in sorted(others, key=lambda other: len(other.causes))[:MOST_REMEDIES]:
        yield _on_a_remedy(other, cell, results)
    if not others:
        yield f"To mend it: {cause.fix}"


def _on_a_remedy(cell: CellResult, faulty: CellResult, results: SweepResult) -> str:
    changed = " ".join(f"{key}={show(value)}" for key, value in cell.keys.items() if value != faulty.keys[key])
    verdict = (
        "trains as one process does"
        if cell.verdict == "equivalent"
        else "is still not the same training as one process's"
    )
    text = f"The same with {changed} {verdict}."
    if not (names := _shown_metrics(cell, results)):
        return text
    name, original, its_own = names[0], _reference(faulty, results), _reference(cell, results)
    text += f" It gives {words.metric_title(results, name)} {formats.metric(cell.metrics, name)}"
    text += _gap(cell.metrics[name], faulty.metrics.get(name), original.metrics.get(name) if original else None)
    if faulty.examples_seen and (more := (cell.examples_seen or 0) / faulty.examples_seen) > MORE_EXAMPLES:
        text += f", with {more:.2g} times the examples"
    if its_own and its_own is not original:
        text += f"; one process with {changed} gets {formats.metric(its_own.metrics, name)}"
    return f"{text}."


def _gap(own: float | None, faulty: float | None, original: float | None) -> str:
    """How much of the way from the faulty cell back to one process a remedy goes."""
    if own is None or faulty is None or original is None or math.isclose(faulty, original, rel_tol=CLOSE):
        return ""
    closed = (own - faulty) / (original - faulty)
    if closed < CLOSE:
        return ", which does not narrow the gap"
    if closed > 1 + CLOSE:
        return ", which more than closes the gap"
    return ", which closes the gap" if closed > 1 - CLOSE else f", which closes {closed:.0%} of the gap"


def _on_the_rest(cells: list[CellResult]) -> str | None:
    rest = [cell for cell in cells if cell.verdict not in ("equivalent", "differs")]
    return f"No answer for {findings.counts(rest)}." if rest else None
