"""A finding's `where`, and the answer to a sweep's question."""

import itertools
import re
from pathlib import Path

import pytest
import yaml
from driving import ROOT
from hypothesis import given
from hypothesis import strategies as st
from made_up import differs, sweep

from sweepgrad import CellResult, Results
from sweepgrad.report import markdown
from sweepgrad.report.answer import answer
from sweepgrad.report.coverage import where

AXES = {"world_size": ["1", "2", "4"], "amp": ["fp32", "fp16"], "clip": ["none", "each_micro"]}
GRID = [dict(zip(AXES, values, strict=True)) for values in itertools.product(*AXES.values())]


def grid(points, keys=AXES):
    cells = [CellResult(id=f"c{n}", keys=point) for n, point in enumerate(points)]
    return Results(2, "s", "", list(keys), cells, [], Path("s"))


@given(st.lists(st.sampled_from([True, False, False, None]), min_size=len(GRID), max_size=len(GRID)).filter(any))
def test_where_covers_exactly_its_cells(marks):
    """None leaves the cell out of the grid, as `exclude` would."""
    results = grid([point for point, mark in zip(GRID, marks, strict=True) if mark is not None])
    chosen = list(itertools.compress(results.cells, [mark for mark in marks if mark is not None]))
    parts = [re.findall(r"(\w+)=(\S+)", part) for part in where(chosen, results).split(" or ")]

    def fits(cell):
        return any(all(cell.keys[key] in values.split(",") for key, values in part) for part in parts)

    assert list(filter(fits, results.cells)) == chosen


def test_where_is_short_and_says_what_it_leaves_out():
    results = grid(GRID)
    either = [cell for cell in results.cells if cell.keys["world_size"] != "1" or cell.keys["amp"] == "fp16"]
    assert where(either, results) == "amp=fp16 or world_size=2,4"
    assert where([*results.cells, CellResult(id="r", label="reference")], results) == "every cell or reference"
    square = grid([{"a": a, "b": b} for a in range(10) for b in range(10)], "ab")
    assert where(square.cells[::11], square).endswith("a=7 b=7, and 2 more cells that the report lists")
    hidden = grid([{"token": "***"}] * 2, ["token"])
    assert where(hidden.cells[1:], hidden) == "cell c1"


@pytest.mark.parametrize("path", sorted(ROOT.glob("conf/experiment/*.yaml")), ids=lambda path: path.stem)
def test_each_experiment_has_a_question_and_points_to_a_loop(path):
    config = yaml.safe_load(path.read_text())
    files = re.findall(r"examples/\S+\.py", config["see_also"])
    assert config["question"].endswith("?") and "/loops/" in files[0] and all((ROOT / file).exists() for file in files)


def test_an_answer_follows_what_was_measured(tmp_path):
    def said(name, record, **keys):
        return " ".join(answer(sweep(tmp_path / name, record, experiment="where_to_clip", **keys)))

    def record(cell):
        if cell.clip == "each_micro_growing":
            return differs("clip_each_micro") | {
                "metrics": {"loss": 3.0},
                "history": [{"step": 1, "grad_norm_clipped": 2}],
            }
        return differs("clip_before_unscale") if (cell.clip, cell.amp) == ("before_unscale", "fp16") else {}

    text = said("a", record)
    assert text.startswith("What works: clip once per update") and "goes wrong, though not with amp=fp32" in text
    assert (
        "held-out loss 3.000, where one process gets 1.000" in text and "norm up to 2, though max_norm is 0.5" in text
    )
    assert text.count("goes wrong") == 2 and text.count("changed nothing") == 3
    assert "goes wrong" not in said("b", lambda cell: {}, amp="fp32")
    own_fault = said("c", lambda cell: differs("batch_dependent") if cell.world_size > 1 else {})
    assert "batch_dependent" in own_fault and not re.search("What works|goes wrong", own_fault)
    assert said("d", lambda cell: None) == "No answer for 12 cells: 12 not finished."


def test_a_users_question_is_answered_and_stays_text(tmp_path):
    question = "Which <b>rate</b>, of these?"
    results = sweep(tmp_path, lambda cell: {"metrics": {"loss": cell.lr}}, lr=[1, 2], best_by="loss", question=question)
    assert f"Question: {question}\nAnswer:\n  - Best by held-out loss (lower is better): lr=1.0" in str(results)
    assert "**Which \\<b\\>rate\\</b\\>, of these?**\n\n- Best by" in markdown.render(results)
    assert "&lt;b&gt;rate&lt;/b&gt;, of these?</b></p>\n<p>Best by" in results._repr_html_()
