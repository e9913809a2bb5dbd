"""The table and the findings, at 100 columns and with hundreds of cells."""

import itertools
import re
import shutil
from dataclasses import replace

import pytest
from driving import ROOT
from made_up import differs, sweep

import sweepgrad
from sweepgrad.diagnosis.checks import CHECKS
from sweepgrad.report import checks, findings, table
from sweepgrad.report.formats import FORMATS
from sweepgrad.report.speed import fastest


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    copy = tmp_path_factory.mktemp("terminal") / "sweep"
    return sweepgrad.load(shutil.copytree(ROOT / "tests" / "fixtures" / "format-1", copy))


def test_four_hundred_cells_read_as_a_short_table_and_a_few_findings(results):
    cells = [
        replace(cell, id=str(n), keys=cell.keys | {"seed": n // 8, "task": f"/a/long/path/{'to/' * 30}task{n % 2}.py"})
        for n, cell in zip(range(400), itertools.cycle(results.cells))
    ]
    large = replace(results, cells=cells, references=[], varying=[*results.varying, "seed", "task"])
    lines = [line.plain for line in table.lines(large, {}, 100)]
    assert len(lines) < 45 and max(map(len, lines)) <= 100
    assert all(any(table.outcome(cell, {}) in line for line in lines) for cell in cells)
    assert any("task1.py" in line for line in lines)
    assert [finding.title for finding in findings.findings(large)] == [f.title for f in findings.findings(results)]


def test_the_fastest_cell_comes_with_its_ties_and_caveats(results):
    fine = next(cell for cell in results.cells if cell.verdict == "equivalent")
    fine = replace(fine, speed_error=0.01, timing_caveat=None)

    def advice(*speeds, **changes):
        cells = [replace(fine, id=n, label=f"cell {n}", samples_per_second=speed) for n, speed in enumerate(speeds)]
        return fastest(replace(results, cells=[*cells[:-1], replace(cells[-1], **changes)]))

    assert advice(100, 200) == "Fastest equivalent cell: cell 1, at 200 samples/s."
    assert "tied with cell 0" in advice(198, 200)
    assert "tied with cell 0" in advice(170, 200, speed_error=0.1)
    assert "not representative: 4 ranks shared 2 cores" in advice(100, 200, timing_caveat="4 ranks shared 2 cores")
    assert "cell: cell 1" in advice(100, 200, 300, verdict="differs") and advice(100, 200, verdict="differs") is None
    assert "deliberate faults aside: cell 1" in advice(100, 200, 300, config=fine.config | {"sync": "never"})


def test_a_layout_that_all_cells_share_is_stated(results):
    assert findings.setting(results) == "Every cell has world_size=2; the reference has world_size=1. Ran on CPU."
    assert findings.setting(replace(results, varying=[*results.varying, "world_size"])) == "Ran on CPU."


@pytest.mark.parametrize(("value", "shown"), [(999.4, "999"), (999.7, "1,000"), (1234.4, "1,234")])
def test_a_rate_that_rounds_up_to_a_thousand_has_no_exponent(value, shown):
    assert FORMATS["rate"](value) == shown


def audit(tmp_path, record):
    (script := tmp_path / "train.py").write_text("")
    return sweep(
        tmp_path / "sweep", lambda cell: record if cell.world_size > 1 else {}, script=str(script), world_size=2
    )


def test_the_verdict_cause_line_and_next_command_come_before_the_table(tmp_path):
    record = differs("clip_each_micro")
    record["causes"][0]["lines"] = [{"site": "train.py:19", "text": "clip_grad_norm_(weights, 1)"}]
    results = audit(tmp_path, record)
    assert str(results).startswith(
        "Verdict: differs. 1 bug was found.\n\n"
        "clip_each_micro (bug)\n"
        "  line:     train.py:19\n"
        "              clip_grad_norm_(weights, 1)\n"
        "  evidence: it is off\n"
        "  fix:      Mend it.\n\n"
        f"Next: apply the fix, and run this again:\n  {results.command}\n\n"
        "ranks  accum"
    )


def test_the_next_command_fits_what_was_found(tmp_path):
    def said(name, record, **keys):
        return str(sweep(tmp_path / name, lambda cell: record if cell.accum_steps > 1 else {}, **keys))

    assert "Next:" not in said("fine", {}, accum_steps=[1, 2])
    own = said("own", differs("batch_dependent"), accum_steps=[1, 2])
    assert re.search(r"run one of these cells again:\n  python -m sweepgrad .*accum_steps=2", own)
    planned = said("planned", differs("clip_each_micro"), accum_steps=[1, 2], clip="each_micro")
    assert "wrong on purpose" in planned and "python -m sweepgrad audit" in planned
    error = {"rank": 0, "exception": "ValueError", "traceback": "", "log": "rank0.log"}
    assert f"python -m sweepgrad logs {tmp_path / 'crash'} " in said("crash", {"error": error}, accum_steps=[1, 2])


def test_the_legend_explains_only_the_columns_that_are_shown(results):
    def legend(**changes):
        cells = [replace(cell, **changes) for cell in results.cells]
        footnotes = table.of_cells(replace(results, cells=cells, references=[]), {}).footnotes()
        assert all(len(text) <= 100 for text in footnotes)
        return [text.partition(":")[0] for text in footnotes]

    plain = {"timing_caveat": None, "precision_error": None, "syncs_per_step": 1}
    assert legend(**plain) == ["error"]
    assert legend(**plain | {"precision_error": 0.1}) == ["error", "vs fp32"]
    assert legend(**plain, grad_error=None, tolerance=None) == []


def test_every_check_has_a_plain_name():
    assert list(checks.CHECKS) == list(CHECKS)
