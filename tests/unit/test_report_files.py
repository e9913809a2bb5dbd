"""The Markdown summary and the page's curves, which need neither a sweep nor a browser."""

import json
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from sweepgrad import CellResult, Results
from sweepgrad.folder.files import write_text
from sweepgrad.folder.store import Store
from sweepgrad.report import findings, markdown, spreadsheet
from sweepgrad.report.page import curves, html, series, thinning
from sweepgrad.spec.cell import Cell

MARKUP = "<b>x</b> *y* _z_ [a](b) `c` ``d`` | e \\ &amp; ~~f~~ #1"


def cell(n, **fields):
    own = {"id": f"c{n}", "label": f"seed={n}", "keys": {"seed": n}, "config": vars(Cell(seed=n))}
    return CellResult.from_json(own | {"verdict": "equivalent", "metrics": {"loss": 0.5}} | fields)


def remark(kind, text, id="some_id", about=""):
    return {"kind": kind, "id": id, "text": text, "about": about}


def differing(n, evidence="it is off", fix="Mend it.", **fields):
    cause = {"id": "gradient_scale", "kind": "bug", "evidence": evidence, "fix": fix}
    return cell(n, verdict="differs", causes=[cause], **{"reference": "c0", "metrics": {"loss": 0.75}} | fields)


def failed(n, exception):
    error = {"rank": 1, "exception": exception, "traceback": "File /home/ada/x.py", "log": "/home/ada/s/rank1.log"}
    return cell(n, verdict="failed", error=error, metrics={})


def document(*cells, command="python -m sweepgrad -m seed=0,1", dir=Path("s")):
    return Results(1, "s", command, ["seed"], list(cells), [c for c in cells if c.is_reference], dir)


def write_history(path, rows):
    write_text(path, "".join(json.dumps(row) + "\n" for row in rows), durable=False)
    return path


def read_curves(path, most):
    return curves.thinned(series.read(path), most)


def points(found, name):
    values, places = found["series"][name]
    return {found["steps"][place]: value for place, value in zip(places, values, strict=True)}


def test_the_summary_keeps_evidence_effect_and_blind_spots_apart():
    text = markdown.render(
        document(
            cell(0, reference="c0", remarks=[remark("unjudged", "the schedule")]), differing(1), cell(2, verdict=None)
        )
    )
    assert "3 cells: 1 equivalent, 1 differs, 1 not finished" in text
    assert (
        "**gradient_scale** (bug), 1 cell: `seed=1`\n\n- Evidence: it is off\n- Effect: final held-out loss +0.25"
        in text
    )
    assert "- Fix: Mend it." in text and "Not judged: the schedule" in text
    assert "No difference" not in text and "No difference" in markdown.render(document(cell(0)))


def test_remarks_are_grouped_by_what_they_are_and_not_by_their_words():
    same = [remark("note", text, "unused") for text in ("3 parameters got no gradient.", "One was left out.")]
    apart = [remark("note", f"layer{n} got no gradient.", "frozen", about=f"layer{n}") for n in (1, 2)]
    hidden = remark("note", "Any words at all.", "clip_rate")
    cells = [cell(n, remarks=[said]) for n, said in enumerate([*same, *apart, hidden])]
    assert findings.remarks(document(*cells)) == [
        ("3 parameters got no gradient. The figures vary by cell.", 2),
        ("layer1 got no gradient.", 1),
        ("layer2 got no gradient.", 1),
    ]


def test_markup_in_a_notebooks_table_stays_text():
    cells = failed(0, MARKUP), differing(1, MARKUP, keys={"seed": MARKUP}, metrics={"<i>": 1})
    page = document(*cells, cell(2, remarks=[remark("note", MARKUP)]))._repr_html_()
    assert "<table>" in page and page.count("&lt;b&gt;x&lt;/b&gt;") >= 4 and "<i>" not in page and "<b>x" not in page


def test_the_summary_of_a_large_sweep_is_short():
    cells = [
        differing(n, "long " * 500, f"Fix {n}.", remarks=[remark("note", "note", about=str(n))]) for n in range(400)
    ]
    text = markdown.render(document(*cells))
    assert len(text) < 6000 and len(text.splitlines()) < 70
    assert "392 more in report.html" in text


def test_the_summary_names_no_folder():
    command = "python -m sweepgrad -m task=/home/ada/task.py:task 'hydra.sweep.dir=/home/ada/my runs' seed=0,1"
    cells = failed(0, "OSError: no file '/home/ada/data/x.pt'"), differing(1, "off (/home/ada/train.py:12), 3/4 of it")
    text = markdown.render(document(*cells, command=command))
    assert "ada" not in text and "runs" not in text
    assert all(kept in text for kept in ("task=.../task.py:task seed=0,1", "'.../x.pt'", "(.../train.py:12), 3/4"))


def test_markup_in_the_summary_stays_text():
    cells = (
        failed(0, MARKUP + "\n\n# x"),
        differing(1, MARKUP, label=MARKUP, remarks=[remark("note", "> ask @ada")], metrics={"<i>|": 1}),
    )
    blocks = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(markdown.render(document(*cells)))
    lines = [block.children for block in blocks if block.type == "inline"]
    assert {token.type for line in lines for token in line} == {"text", "code_inline", "strong_open", "strong_close"}
    texts = ["".join(token.content for token in line) for line in lines]
    assert {f"Why: rank 1: {MARKUP} # x", f"Evidence: {MARKUP}", MARKUP, "held-out <i>|", "> ask @ada (1 cell)"} <= set(
        texts
    )
    assert "@ada" in [token.content for line in lines for token in line if token.type == "code_inline"]


@given(st.lists(st.none() | st.floats(-1e6, 1e6), min_size=1, max_size=300), st.integers(curves.FEWEST, 60))
def test_thinning_keeps_the_ends_the_extremes_and_a_gap(values, most):
    whole = [(step, None, value) for step, value in enumerate(values)]
    thinned = [whole[place] for place in thinning.extremes(np.arange(len(values)), np.array(values, dtype=float), most)]
    assert len(thinned) <= most and thinned == [point for point in whole if point in thinned]
    assert (thinned[0], thinned[-1]) == (whole[0], whole[-1])
    numbers, kept = [value for value in values if value is not None], [value for _, _, value in thinned]
    assert not numbers or {min(numbers), max(numbers)} <= set(kept)
    assert (None in kept) == (None in values)


def test_a_long_history_keeps_its_spikes_and_evaluations_in_little_memory(tmp_path):
    def read(steps):
        odd = {777: 50.0, 5001: -9.0, 9000: None}
        rows = (
            {"step": n, "examples_seen": 8 * n, "loss": odd.get(n, 1 / n), "lr": 0.1, "clipped": True}
            | ({"eval/loss": 1.0} if n % 500 == 0 else {})
            for n in range(1, steps + 1)
        )
        path = write_history(tmp_path / "history.jsonl", rows)
        tracemalloc.start()
        found, (_, peak) = read_curves(path, 50), tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert len(points(found, "loss")) <= 50 and odd.items() <= points(found, "loss").items()
        assert list(points(found, "eval/loss")) == list(range(500, steps + 1, 500))
        assert points(found, "lr") == {1: 0.1, steps: 0.1} and "clipped" not in found["series"]
        assert found["seen"] == [8 * step for step in found["steps"]]
        return peak

    read(10_000)  # NumPy imports some of its parts when they are first used.
    assert (read(40_000) - read(10_000)) / 30_000 < 120  # bytes for each further row. As a dict, one takes over 300.


def test_a_column_that_is_null_in_most_rows_is_one_line_and_a_rare_null_is_a_gap(tmp_path):
    rows = [
        {"step": n, "val/f1": n / 1000 if n % 10 == 0 else None, "loss": None if n == 7 else 1 / n}
        for n in range(1, 1001)
    ]
    found = read_curves(write_history(tmp_path / "history.jsonl", rows), 50)
    assert points(found, "val/f1") == {n: n / 1000 for n in range(10, 1001, 10)}
    assert points(found, "loss")[7] is None


def test_a_torn_line_costs_only_itself(tmp_path):
    (tmp_path / "history").write_text('{"step": 1, "loss": 3}\n{"step": 2, "lo\n{"step": 3, "loss": NaN}\n{"step": 4')
    assert points(read_curves(tmp_path / "history", 50), "loss") == {1: 3, 3: None}


def test_a_rebuild_reads_only_the_histories_that_changed(tmp_path, monkeypatch):
    store, sweep = Store(tmp_path), document(cell(0), cell(1), cell(2), dir=tmp_path)
    paths = [write_history(store.cell(f"c{n}").history_file, [{"step": 1, "loss": n}]) for n in range(3)]
    html.render(sweep)
    write_history(paths[1], [{"step": 1, "loss": 1}, {"step": 2, "loss": 7}])
    asked, read = [], series.read
    monkeypatch.setattr(series, "read", lambda path: asked.append(path) or read(path))
    again = html.render(sweep)
    assert asked == [paths[1]]
    store.cell("c2").curves_file.write_bytes(b"\xff damaged\n")
    assert html.render(sweep) == again and asked == paths[1:]


def test_a_first_build_parses_each_history_once(tmp_path, monkeypatch):
    cells = [cell(n, reference=f"c{n % 5}") for n in range(20)]
    paths = [write_history(Store(tmp_path).cell(own.id).history_file, [{"step": 1, "loss": 1}]) for own in cells]
    asked, read = [], series.read
    monkeypatch.setattr(series, "read", lambda path: asked.append(path) or read(path))
    html.render(document(*cells, dir=tmp_path))
    assert sorted(asked) == sorted(paths)


def test_writing_the_page_imports_nothing_heavy(tmp_path):
    code = (
        "import sys; from sweepgrad.report.page import html; from sweepgrad import Results\n"
        f"page = html.render(Results.from_json({document(cell(0)).to_json()!r}, '.'))\n"
        "print('plotly.js v' in page, {'plotly', 'torch'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout == "True set()\n"


def test_a_control_character_in_a_name_or_value_does_not_reach_the_table():
    table = spreadsheet.render([{"metric \x1b[2J": "a\x9b31m\x00b", "two\nlines": "é\u00a0"}])
    assert table == '\ufeff"metric ?[2J","two\nlines"\r\n"a?31m?b","é\u00a0"\r\n'
