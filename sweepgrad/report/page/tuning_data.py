"""What the page's scripts are told about a search of layouts, beyond its sweep."""

from dataclasses import replace

from sweepgrad.analysis.tuning import TuneResult
from sweepgrad.folder.files import Json
from sweepgrad.report import tuning
from sweepgrad.results import CellResult, SweepResult


def describe(tuned: TuneResult) -> Json:
    table = tuning.layouts(tuned, most=len(tuned.candidates))
    columns = [column for column in table.columns if column.title != "outcome"]
    return {
        "columns": [{"title": column.title, "right": column.right} for column in columns],
        "layouts": [
            {
                "label": one.label,
                "texts": [column.texts[place] for column in columns],
                "outcome": one.outcome,
                "reason": one.reason,
                "cell": one.cell,
                "speed": one.samples_per_second,
                "memory": one.peak_memory_bytes,
            }
            for place, one in enumerate(tuned.candidates)
        ],
        "note": " ".join(table.footnotes()),
        "times": tuning.times(tuned),
        "command": tuned.command,
        "memory_limit": tuned.memory_limit,
    }


def as_it_was_timed(results: SweepResult, tuned: TuneResult) -> SweepResult:
    """With the speeds of the answer, which count loading the data and may be the median of several runs."""
    speeds = {one.cell: one.samples_per_second for one in tuned.candidates}

    def timed(cells: list[CellResult]) -> list[CellResult]:
        return [replace(cell, samples_per_second=speeds.get(cell.id)) for cell in cells]

    return replace(results, cells=timed(results.cells), references=timed(results.references))
