"""Which runs count as diverged, and that every kind of output says so."""

import math

import pytest
from made_up import differs, sweep

from sweepgrad.analysis import divergence
from sweepgrad.folder import history
from sweepgrad.folder.store import Store
from sweepgrad.report import markdown
from sweepgrad.report.speed import fastest

NAN = math.nan


def rows(losses, **more):
    return [{"step": step, "loss": loss} | more for step, loss in enumerate(losses, 1)]


@pytest.mark.parametrize(
    ("logged", "step"),
    [
        pytest.param(rows([2.3, 1e26, NAN, NAN], grad_norm=NAN), 3, id="NaN for good"),
        pytest.param(rows([math.inf] * 3), 1, id="infinite from the start"),
        pytest.param(rows([2.3, 3770, 837, 2.4, 2.3]), 2, id="blown up, and left at chance"),
        pytest.param(rows([-5, -4, 1e9]), 3, id="blown up from below zero"),
        pytest.param(rows([2.3, 500, 1, 0.1]), None, id="a spike that it recovers from"),
        pytest.param(rows([2.3, NAN, 2.2, 2.1]), None, id="one overflow"),
        pytest.param(rows([1e-4, 0.5, 3]), None, id="a first loss near zero"),
        pytest.param(rows([2.3, 2.2, NAN], grad_norm=0.5), None, id="the mean of an empty selection"),
        pytest.param([*rows([2.3]), {"step": 2, "loss": NAN, "tokens": 0}], None, id="nothing to count"),
        pytest.param(rows([None, None, 2.3, None, None, 2.2, None]), None, id="logged now and then"),
        pytest.param([{"step": 0, "eval/loss": 1e9}], None, id="no update yet"),
    ],
)
def test_what_counts_as_diverged(tmp_path, logged, step):
    folder = Store(tmp_path).cell("own")
    history.write(folder.history_file, logged, durable=False)
    assert divergence.of(folder).get("diverged_at") == step


def test_the_kept_answer_follows_a_history_that_grows(tmp_path):
    folder = Store(tmp_path).cell("own")
    for losses, step in (([1.0] * 3000, None), ([1.0] * 3000 + [NAN], 3001)):
        history.write(folder.history_file, rows(losses), durable=False)
        assert [divergence.of(folder).get("diverged_at") for _ in range(2)] == [step, step]
        assert folder.divergence_file.exists()


def test_every_output_marks_a_diverged_cell(tmp_path):
    def record(cell):
        return {"history": rows([2.3, 900, 800] if cell.lr > 1 else [2.3, 1, 0.5]), "samples_per_second": 100}

    results = sweep(tmp_path, record, lr=[0.1, 3], world_size=[1, 2])
    assert {(row["lr"], row["verdict"], row["diverged_at"]) for row in results.rows()} == {
        (0.1, "equivalent", None),
        (3, "equivalent", 2),
    }
    for shown in (" ".join(str(results).split()), markdown.render(results), results._repr_html_()):
        assert "4 cells: 4 equivalent; 2 of them diverged" in shown and "equivalent, diverged" in shown
        assert "blew up in update 2" in shown and "That happens in one process too" in shown
    assert "lr=3" not in fastest(results)


def test_a_cell_that_diverges_alone_keeps_its_cause(tmp_path):
    broken = differs("gradient_scale") | {"history": rows([2.3, None])}
    said = " ".join(str(sweep(tmp_path, lambda cell: broken if cell.world_size > 1 else {}, world_size=2)).split())
    assert said.startswith("Verdict: differs, and it diverged. 1 bug was found. gradient_scale (bug)")
    assert "since update 2. In one process it does not diverge." in said
