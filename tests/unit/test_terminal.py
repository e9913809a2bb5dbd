"""The table and the findings, at 100 columns and with hundreds of cells."""

import copy
import itertools

import pytest
from driving import ROOT

from sweepgrad.folder.reader import Results
from sweepgrad.folder.store import Store
from sweepgrad.report import findings, table


@pytest.fixture(scope="module")
def document():
    return Results(Store(ROOT / "tests" / "fixtures" / "format-1")).document()


def test_four_hundred_cells_read_as_a_short_table_and_a_few_findings(document):
    cells = []
    for number, cell in zip(range(400), itertools.cycle(document["cells"])):
        cells.append(copy.deepcopy(cell) | {"id": str(number)})
        cells[-1]["keys"] |= {"seed": number // 8, "task": f"/a/very/long/path/{'to/' * 30}task{number % 2}.py"}
    large = document | {"cells": cells, "references": [], "varying": [*document["varying"], "seed", "task"]}
    lines = [line.plain for line in table.lines(large, {}, 100)]
    assert len(lines) < 45 and max(map(len, lines)) <= 100
    assert all(any(table.outcome(cell, {}) in line for line in lines) for cell in cells)
    assert any("task1.py" in line for line in lines)
    assert [finding.title for finding in findings.findings(large)] == [f.title for f in findings.findings(document)]


def test_the_fastest_cell_comes_with_its_ties_and_caveats(document):
    fine = next(cell for cell in document["cells"] if cell["verdict"] == "equivalent")

    def advice(*speeds, **changes):
        cells = [
            fine
            | {"id": n, "label": f"cell {n}", "samples_per_second": speed, "speed_error": 0.01, "timing_caveat": None}
            for n, speed in enumerate(speeds)
        ]
        cells[-1] |= changes
        return findings.fastest({"cells": cells})

    assert advice(100, 200) == "Fastest equivalent cell: cell 1, at 200 samples/s."
    assert "tied with cell 0" in advice(198, 200)
    assert "tied with cell 0" in advice(170, 200, speed_error=0.1)
    assert "not representative: 4 ranks shared 2 cores" in advice(100, 200, timing_caveat="4 ranks shared 2 cores")
    assert "cell 0" in advice(100, 200, verdict="differs")
    assert "sound settings: cell 0" in advice(100, 200, config=fine["config"] | {"sync": "never"})


def test_a_layout_that_all_cells_share_is_stated(document):
    assert findings.setting(document) == "Every cell has world_size=2; the reference has world_size=1."
    assert findings.setting(document | {"varying": [*document["varying"], "world_size"]}) is None
