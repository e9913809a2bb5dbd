"""Many cells, read as a few findings. The terminal, the page, the summary and a notebook all show these."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import get_args

from sweepgrad.analysis import direction
from sweepgrad.diagnosis.causes import CAUSES
from sweepgrad.report.coverage import where
from sweepgrad.report.search import baseline
from sweepgrad.report.speed import HOW
from sweepgrad.report.words import KINDS, NO_REFERENCE, lacks_only_a_reference, metric_title
from sweepgrad.results import CellResult, Config, Line, Remark, SweepResult, VerdictName, unique
from sweepgrad.spec.cell import KEYS
from sweepgrad.spec.keys import SAME
from sweepgrad.spec.values import counted, show

ONLY_FOR_ITS_CELL = ("clip_rate",)  # Remarks that nearly every cell has, and that say nothing about the sweep.
FP32_ROUNDING = 1e-7  # A smaller change of a metric is shown as 0.
MOST_METRICS = 2  # whose changes are given as a finding's effect
MOST_LOGGED = 3  # metrics in the terminal. The report has all.
ORDER = ["failed", *(cause.id for cause in CAUSES), "diverged", "inconclusive", "skipped"]


@dataclass(frozen=True)
class SweepFinding:
    """The cells of a sweep that share a cause, an error or a doubt."""

    verdict: str  # differs (for any cause, also a failed cell's), diverged, inconclusive, failed or skipped
    title: str  # a cause's id, or the verdict
    cells: list[CellResult]
    count: str  # of those, as in `3 cells and 1 reference`
    where: str  # what these cells have in common
    example: str  # the label of the cell that `evidence` is from
    evidence: str
    kind: str | None = None  # bug or recipe
    fix: str | None = None
    effect: str | None = None  # on the final metrics, which is another matter than whether the gradient is right
    lines: list[Line] = field(default_factory=list)  # the line to change, and a library's that it calls
    traceback: str | None = None
    log: str | None = None

    @property
    def heading(self) -> str:
        return f"{self.title} ({KINDS[self.kind]})" if self.kind else self.title


def tally(results: SweepResult) -> str:
    return counts(results.cells)


def counts(cells: list[CellResult]) -> str:
    found = Counter(f"with {NO_REFERENCE}" if lacks_only_a_reference(c) else c.verdict or "not finished" for c in cells)
    order = ["equivalent", f"with {NO_REFERENCE}", *get_args(VerdictName)[1:], "not finished"]
    plural = {"differs": "differ"} if found["differs"] > 1 else {}
    parts = [f"{found[word]} {plural.get(word, word)}" for word in order if found[word]]
    text = f"{counted(len(cells), 'cell')}: {', '.join(parts)}"
    diverged = sum(cell.diverged_at is not None for cell in cells)
    return f"{text}; {diverged} of them diverged" if diverged else text


def count(cells: list[CellResult], results: SweepResult) -> str:
    """A reference that the sweep added is not one of its cells."""
    asked = {cell.id for cell in results.cells}
    added = sum(cell.id not in asked for cell in cells)
    numbers = {"cell": len(cells) - added, "reference": added}
    return " and ".join(counted(number, noun) for noun, number in numbers.items() if number)


def setting(results: SweepResult) -> str:
    """What belongs under any table of cells."""
    return " ".join(
        filter(None, [baseline(results), _without_references(results), _in_common(results), _hardware(results)])
    )


def _without_references(results: SweepResult) -> str | None:
    if not (cells := list(filter(lacks_only_a_reference, results.cells))):
        return None
    unseen = "a script's gradient is not checked" if cells[0].config["script"] else "some faults cannot show"
    return (
        f'With reference=none there is no single-process run, so {unseen}, and "{NO_REFERENCE}" has the verdict '
        "inconclusive."
    )


def ran_on(cell: CellResult) -> str | None:
    """A folder from before the hardware was noted knows only the kind of device."""
    ran = cell.effective_batch is not None
    hardware = cell.hardware or ({"cpu": "CPU", "cuda": "a GPU"}.get(cell.config["device"]) if ran else None)
    return f"{hardware} with {cell.backend}" if cell.backend else hardware


def _hardware(results: SweepResult) -> str | None:
    places: dict[str, list[CellResult]] = defaultdict(list)
    for cell in unique(results.cells + results.references):
        if place := ran_on(cell):
            places[place].append(cell)
    if not places:
        return None
    texts = [f"{place} ({_which(cells, results)})" if len(places) > 1 else place for place, cells in places.items()]
    reasons = dict.fromkeys(cell.cpu_fallback for cells in places.values() for cell in cells if cell.cpu_fallback)
    fallback = "".join(f" device=auto fell back to the CPU: {reason}" for reason in reasons)
    return f"Ran on {'; '.join(texts)}.{fallback}"


def _which(cells: list[CellResult], results: SweepResult) -> str:
    """Ranks decide the backend, and a queue the kind of GPU."""
    asked = {cell.id for cell in results.cells}
    if not (own := [cell for cell in cells if cell.id in asked]):
        return "reference"
    return f"{counted(len(own), 'cell')}: {where(own, results)}" if results.varying else counted(len(own), "cell")


def _in_common(results: SweepResult) -> str | None:
    """What all cells have in common and their references lack, since a table shows only the keys that vary."""
    if not (results.varying and results.references):
        return None
    cells, references = ([cell.config for cell in some] for some in (results.cells, results.references))
    # A key that is unset in the reference, as micro_batch is, shows there as the value that was derived for it.
    fixed = [name for name, key in KEYS.items() if key.reference not in (SAME, None) and name not in results.varying]
    shared = [key for key in fixed if all(own[key] == cells[0][key] for own in cells)]
    if not (keys := [key for key in shared if any(other[key] != cells[0][key] for other in references)]):
        return None

    def pairs(configs: list[Config]) -> str:
        """A reference that had to accumulate has its own accum_steps."""
        return " ".join(f"{key}={' or '.join(dict.fromkeys(show(own[key]) for own in configs))}" for key in keys)

    return f"Every cell has {pairs(cells)}; the reference has {pairs(references)}."


def findings(results: SweepResult) -> list[SweepFinding]:
    """Failures first, then causes from upstream down, then what could not be judged."""
    groups: dict[tuple[str, str], list[CellResult]] = defaultdict(list)
    troubled = [other for other in results.references if other.error or other.causes or other.divergence]
    for cell in unique(results.cells + troubled):
        for group in _groups_of(cell):
            groups[group].append(cell)
    ordered = sorted(groups, key=lambda group: (ORDER.index(group[0]) if group[0] in ORDER else len(CAUSES), group))
    return [_finding(group[0], groups[group], results) for group in ordered]


def _groups_of(cell: CellResult) -> Iterator[tuple[str, str]]:
    """The title of each finding that the cell belongs to, and what sets it apart from others with that title."""
    for cause in cell.causes:
        yield cause.id, f"{cause.fix} {cause.site}" if cell.error else cause.fix
    if cell.divergence:
        yield "diverged", ""
    if cell.error and not cell.causes:
        yield "failed", cell.error.signature
    elif cell.verdict in ("inconclusive", "skipped") and not lacks_only_a_reference(cell):
        yield cell.verdict, repr([(r.id, r.about) for r in cell.remarks if r.kind in ("doubt", "skip")])


def _finding(title: str, cells: list[CellResult], results: SweepResult) -> SweepFinding:
    first = min(cells, key=lambda cell: (len(cell.causes), -(cell.effective_batch or 0)))
    found = SweepFinding(title, title, cells, count(cells, results), where(cells, results), first.label, evidence="")
    if title == "diverged":
        return replace(found, evidence=f"{first.divergence}{_in_one_process(first, results)}")
    if error := first.error:
        found = replace(found, traceback=error.traceback, log=error.log)
    if first.causes:
        cause = next(cause for cause in first.causes if cause.id == title)
        found = replace(found, verdict="differs", evidence=cause.evidence, kind=cause.kind, fix=cause.fix)
        return replace(found, effect=_effect(title, cells, results), lines=cause.lines)
    if error:
        return replace(
            found, evidence=error.exception if error.rank is None else f"rank {error.rank}: {error.exception}"
        )
    return replace(found, evidence=first.reason or "")


def _in_one_process(cell: CellResult, results: SweepResult) -> str:
    """Whether the layout can be to blame for a cell's divergence."""
    reference = next((other for other in results.references if other.id == cell.reference), None)
    if reference is None or reference.effective_batch is None or cell.config.get("against"):
        return ""
    if reference.divergence:
        return " That happens in one process too, so look at the learning rate and the data before the layout."
    return " In one process it does not diverge."


def _effect(title: str, cells: list[CellResult], results: SweepResult) -> str | None:
    """How far the final metrics moved: in the cells that have no other fault, if there are any."""
    alone = [cell for cell in cells if len(cell.causes) == 1]
    logged = _only_logged(results)
    names, parts = [name for name in metric_names(results) if name not in logged][:MOST_METRICS], []
    # A reference that has the fault too, as one that had to accumulate may, would make it look harmless.
    references = {cell.id: cell for cell in results.references if title not in (cause.id for cause in cell.causes)}
    for name in names:
        if changes := _moved(alone or cells, references, name):
            parts.append(f"{metric_title(results, name)} {_span(changes)}")
    if not parts:
        return None
    text = f"final {', '.join(parts)} against the reference"
    if not alone:
        text += ", with other faults"
    elif len(alone) < len(cells):
        text += f", in the {counted(len(alone), 'cell')} with no other fault"
    fine = [cell for cell in results.cells if cell.verdict == "equivalent" and not cell.is_reference]
    fine = [cell for cell in fine if not cell.divergence]
    if noise := [abs(change) for change in _moved(fine, references, names[0])]:
        how_far = f"moved {names[0]} by up to {max(noise):.1g}" if any(noise) else f"did not move {names[0]}"
        text += f" (equivalent cells {how_far})"
    return text


def _moved(cells: list[CellResult], references: dict[str, CellResult], metric: str) -> list[float]:
    """Not `metric_changes`: against a pinned baseline, those also hold what other settings changed."""
    changes = []
    for cell in cells:
        if reference := references.get(cell.reference or ""):
            own, other = cell.metrics.get(metric), reference.metrics.get(metric)
            if own is not None and other is not None:
                changes.append(own - other)
    return changes


def _span(changes: list[float]) -> str:
    ends = (f"{change:+.2g}" if abs(change) > FP32_ROUNDING else "0" for change in (min(changes), max(changes)))
    return " to ".join(dict.fromkeys(ends))


def metric_names(results: SweepResult) -> list[str]:
    """The one that `best_by` names, the loss, the user's own, and last the loss's terms."""
    names = dict.fromkeys(name for cell in results.references + results.cells for name in cell.metrics)
    first = results.best.metric if results.best else None
    return sorted(names, key=lambda name: (name != first, name.startswith("loss/")))


def metrics_in_a_table(results: SweepResult) -> list[str]:
    """A script may log dozens. An audit's were cut short, and are not held against its twin's unless watched."""
    names, logged = metric_names(results), _only_logged(results)
    room = MOST_LOGGED if results.best or len(results.cells) > 1 or not results.references else 0
    by_name = sorted((name for name in names[1:] if name in logged), key=lambda name: not direction.by_name(name))
    shown = [name for name in [*names[:1], *by_name] if name in logged][:room]
    return [name for name in names if name not in logged or name in shown]


def _only_logged(results: SweepResult) -> set[str]:
    """The metrics that nobody asked to watch."""
    cells = results.references + results.cells
    watched = {name.lower() for cell in cells for name in (cell.config.get("watch") or "").split(",")}
    return {name for cell in cells for name in cell.logged if name.lower() not in watched}


def blind_spots(cell: CellResult) -> list[Remark]:
    """What was left unjudged. The doubts of an inconclusive cell are not among them: they are shown as its reason."""
    kinds = ("unjudged",) if cell.verdict == "inconclusive" else ("doubt", "unjudged")
    return [remark for remark in cell.remarks if remark.kind in kinds]


def remarks(results: SweepResult) -> list[tuple[str, int]]:
    """Notes and blind spots, each with the number of cells that it holds for."""
    found: dict[tuple[str, str], list[str]] = defaultdict(list)
    for cell in unique(results.cells):
        for remark in blind_spots(cell):
            found[remark.id, remark.about].append(f"Not judged: {remark.text}")
        for remark in cell.remarks:
            is_a_finding = remark.id == "diverged" and cell.divergence
            if remark.kind == "note" and remark.id not in ONLY_FOR_ITS_CELL and not is_a_finding:
                found[remark.id, remark.about].append(remark.text)
    asked = {cell.id for cell in results.cells}
    for remark in (remark for cell in results.references if cell.id not in asked for remark in cell.remarks):
        if remark.id == "reference_accumulates":
            found[remark.id, remark.about].append(remark.text)
    return [*_idle_keys(results)] + [
        (texts[0] if len(set(texts)) == 1 else f"{texts[0]} The figures vary by cell.", len(texts))
        for texts in found.values()
    ]


def _idle_keys(results: SweepResult) -> Iterator[tuple[str, int]]:
    """Swept keys that should change what is trained, and whose values gave the same numbers to the last digit."""
    cells = [cell for cell in unique(results.cells) if cell.loss is not None]
    for key in (key for key in results.varying if key not in HOW):
        outcomes: dict[str, list[str]] = defaultdict(list)
        for cell in cells:
            outcomes[repr(cell.keys | {key: None})].append(repr([cell.loss, cell.metrics]))
        compared = [found for found in outcomes.values() if len(found) > 1]
        if compared and all(len(set(found)) == 1 for found in compared):
            hint = " The keys lr, weight_decay, optimizer and schedule override the task's own."
            text = f"{key} changed no number: its values gave the same loss and metrics, to the last digit."
            yield (
                text + (hint if key.startswith("task_args.") or not (key in KEYS or "." in key) else ""),
                sum(map(len, compared)),
            )
