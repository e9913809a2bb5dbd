"""report.html, as a reader meets it in Chromium."""

import copy
import json
import shutil
import time

import cases
import pytest
from driving import Sweep, sweep, sweepgrad

from sweepgrad import Results, load
from sweepgrad.folder.files import write_text
from sweepgrad.report.page import html

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

MARKUP = '</script><!--<img src=x onerror=alert(1)><a href="x">&amp;</a><i>%{y}$title'
TASK = f"""
import torch
from sweepgrad import Task

def task(broken):
    if broken:
        raise RuntimeError({MARKUP!r})
    data = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
    def loss(model, batch):
        return (model(batch) - 1).square().mean()
    return Task(
        model=lambda: torch.nn.Linear(4, 1), train=data, loss=loss, eval=data,
        metrics=lambda model, batch: {{"<i>score</i>": -loss(model, batch)}},
    )
"""


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("there is no chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def visit(browser):
    """Opens a report. Whatever the test then does, the page may log no error and ask for nothing but itself."""
    page, trouble = browser.new_page(viewport={"width": 1366, "height": 800}), []
    page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
    page.on("pageerror", lambda error: trouble.append(error.stack))
    page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda sent: sent.is_navigation_request() or trouble.append(sent.url))

    def visit(folder):
        page.goto((folder / "report.html").as_uri())
        return settled(page)

    yield visit
    page.close()
    assert trouble == []


@pytest.fixture(scope="module")
def ran(browser, tmp_path_factory):
    """Half of the cells fail, one of the others is skipped, and the folder is moved before the report is rebuilt."""
    home = tmp_path_factory.mktemp("report")
    (home / "<i>task.py").write_text(TASK)
    grid = ["+task_args.broken=false,true", "accum_steps=2,10,100", "loss_norm=count,undivided", "steps=8"]
    first = sweep(home / "first", "task='<i>task.py'", "eval_every=4", *grid, status=1)
    moved = first.folder.rename(home / "moved")
    (moved / "report.html").unlink()
    assert sweepgrad("report", moved).returncode == 0
    return Sweep(moved)


def settled(page):
    page.wait_for_selector("body[aria-busy=false]", timeout=60_000)
    return page


def traces(page, selector="#curves .plot"):
    return settled(page).locator(selector).first.evaluate("plot => plot.data")


def overlaid(page):
    return {trace["meta"][0] for trace in traces(page)}


def rows(page):
    return page.locator("tr.cell").evaluate_all("rows => rows.map(row => row.dataset.id)")


def tile(page, cell):
    return page.locator(f".tile[data-id='{cell['id']}']")


def rebuilt(ran, folder, document):
    shutil.copytree(ran.folder / "cells", folder / "cells", dirs_exist_ok=True)
    write_text(folder / "report.html", html.render(Results.from_json(document, folder)))
    return folder


def test_findings_come_first_and_verdicts_need_no_colour(ran, visit):
    page = visit(ran.folder)
    wrong = ran.cell(broken=False, accum_steps=2, loss_norm="undivided")
    assert page.locator("h2").all_text_contents()[:3] == ["Findings", "Verdict map", "Curves"]
    assert page.locator("#findings h3").all_text_contents() == ["failed", "gradient_scale", "skipped"]
    card = page.locator("#findings .bug").first
    expect(card).to_contain_text(wrong["causes"][0]["fix"])
    expect(card).to_contain_text("against the reference")
    signs = {(cell["verdict"], tile(page, cell).inner_text()[0]) for cell in ran.cells}
    assert len(signs) == len({sign for _, sign in signs}) == 4
    log = page.locator("#findings .failed code", has_text="rank0.log").inner_text()
    assert log.startswith("cells/") and (ran.folder / log).exists()
    assert "default-src 'none'" in page.locator("meta[http-equiv]").get_attribute("content")


def test_choosing_overlays_just_those_cells_and_their_reference(ran, visit):
    page = visit(ran.folder)
    right, wrong = (ran.cell(broken=False, accum_steps=2, loss_norm=norm) for norm in ("count", "undivided"))
    assert len(everything := overlaid(page)) == 5
    tile(page, wrong).click()
    assert overlaid(page) == {wrong["id"], wrong["reference"]}
    assert page.locator("#chosen .command code").inner_text() == wrong["command"]
    page.locator(f"tr[data-id='{right['id']}'] input").check()
    assert overlaid(page) == {right["id"], wrong["id"], wrong["reference"]}
    page.click("#clear")
    assert overlaid(page) == everything
    page.locator("#errors").scroll_into_view_if_needed()
    marker = page.locator("#errors .scatterlayer .trace").nth(1).locator(".point").first.bounding_box()
    page.mouse.click(marker["x"] + marker["width"] / 2, marker["y"] + marker["height"] / 2, delay=100)
    expect(page.locator("#chosen .bug").first).to_be_visible()
    page.locator("#findings article.bug button").click()
    assert overlaid(page) == {wrong["reference"]} | {c["id"] for c in ran.cells if c["verdict"] == "differs"}

    page.get_by_label("Metric", exact=True).first.select_option("grad_norm")
    page.select_option("#axis", "seen")
    own, trusted = (ran.history({"id": cell})[1:] for cell in (wrong["id"], wrong["reference"]))
    (curve,) = (trace for trace in traces(page) if trace["meta"] == [wrong["id"]])
    assert curve["x"] == [row["examples_seen"] for row in own]
    assert curve["y"] == pytest.approx([row["grad_norm"] for row in own], rel=1e-5)
    page.get_by_label("Scale", exact=True).first.select_option("difference")
    (curve,) = (trace for trace in traces(page) if trace["meta"] == [wrong["id"]])
    assert curve["y"] == pytest.approx(
        [a["grad_norm"] - b["grad_norm"] for a, b in zip(own, trusted, strict=True)], rel=1e-3
    )


def test_the_table_filters_and_sorts(ran, visit):
    page = visit(ran.folder)
    page.fill("#search", "accum_steps=10")  # and not 100
    expect(page.locator("tr.cell")).to_have_count(4)
    assert rows(page) == [cell["id"] for cell in ran.where(accum_steps=10)]
    assert page.locator(".tile:not(.out)").count() == 4
    page.click("#verdicts .bug")
    wrong = ran.cell(broken=False, accum_steps=10, loss_norm="undivided")
    assert rows(page) == [wrong["id"]]
    assert overlaid(page) == {wrong["id"], wrong["reference"]}
    page.get_by_role("button", name="Open").click()
    assert page.locator("tr.open .command code").inner_text() == wrong["command"]
    page.fill("#search", "no such cell")
    expect(page.locator(".plot.empty")).to_have_count(4)
    page.click("#reset")
    assert len(overlaid(page)) == 5

    speeds = {cell["id"]: cell["samples_per_second"] for cell in ran.cells + ran.results["references"]}
    timed = sorted(filter(None, speeds.values()))
    for order in (timed, timed[::-1]):
        page.locator("#table").get_by_role("button", name="samples/s").click()
        assert [speeds[cell] for cell in rows(page)] == order + [None] * (len(speeds) - len(timed))


def test_text_that_holds_html_stays_text(ran, visit, tmp_path):
    document = ran.results | {"name": MARKUP}
    for cell in document["cells"] + document["references"]:
        cell["keys"]["loss_norm"] += "<i>x</i>%{y}"
        cell["notes"], cell["timing_caveat"] = [MARKUP], MARKUP
        cell["remarks"] = [{"kind": "note", "id": "some_id", "text": MARKUP}]
    page = visit(rebuilt(ran, tmp_path, document))
    assert page.title().startswith(MARKUP)
    for selector in ("h1", "#findings", "#remarks"):
        expect(page.locator(selector)).to_contain_text(MARKUP)
    cell = ran.cell(broken=False, accum_steps=2, loss_norm="count")
    tile(page, ran.where(broken=True, accum_steps=2)[0]).click()
    tile(page, cell).click()
    for text in (MARKUP, "<i>task.py", "<i>score</i>"):
        expect(page.locator("#chosen")).to_contain_text(text)
    assert settled(page).locator("#curves .ytitle").last.text_content() == "eval/<i>score</i>"
    for selector, text in (("#curves .plot", "<i>x</i>%{y}"), ("#costs", MARKUP)):
        plot = page.locator(selector).first
        plot.evaluate("plot => Plotly.Fx.hover(plot, [{curveNumber: plot.id ? 0 : 1, pointNumber: 0}])")
        assert text in plot.locator(".hovertext").text_content()
    assert page.locator("img, i, a[href=x], svg a").count() == 0


def test_one_unfinished_script_cell_without_a_twin(ran, visit, tmp_path):
    cell = ran.cell(broken=False, accum_steps=100, loss_norm="count")
    cell |= {"id": "lone", "keys": {}, "verdict": None, "reason": None, "reference": None}
    document = ran.results | {"varying": [], "cells": [cell], "references": []}
    page = visit(rebuilt(ran, tmp_path, document))
    expect(page.locator("#findings")).to_contain_text("1 cell still to be judged")
    assert page.locator(".plot.empty").count() == 4

    lines = (
        '{"step": 1, "grad_norm": 2.0}\n{"step": 2, "grad_norm": null}\n{"step": 3, "grad_norm": 1.0}\n{"step": 4, "g'
    )
    write_text(tmp_path / "cells" / "lone" / "history.jsonl", lines)
    page = visit(rebuilt(ran, tmp_path, document))
    assert [(curve["x"], curve["y"]) for curve in traces(page)] == [([1, 2, 3], [2, None, 1])]
    expect(page.locator(".tile")).to_contain_text("not finished")


def test_a_large_sweep_opens_quickly_and_keeps_its_rare_cells(ran, visit, tmp_path):
    right, wrong = (ran.cell(broken=False, accum_steps=2, loss_norm=norm) for norm in ("count", "undivided"))
    keys, cells = [f"key{place}" for place in range(7)] + ["script"], []
    history = "".join(json.dumps({"step": step, "loss": 1 / step}) + "\n" for step in range(1, 200))
    for n in range(512):
        values = [n >> place & 1 for place in range(7)] + [f"{'long/path/' * 20}train.py --variant {n >> 7}"]
        cell = copy.deepcopy(wrong if n == 333 else right) | {
            "id": f"c{n}",
            "keys": dict(zip(keys, values, strict=True)),
        }
        cells.append(cell | {"reference": None} | ({"grad_error": (0, None)[n]} if n < 2 else {}))
        write_text(tmp_path / "cells" / f"c{n}" / "history.jsonl", history, durable=False)
    rebuilt(ran, tmp_path, ran.results | {"varying": keys, "cells": cells, "references": []})
    started = time.monotonic()
    page = visit(tmp_path)
    assert time.monotonic() - started < 20  # Three seconds on an idle core; the rest is room for a busy one.
    assert page.locator(".tile").count() == 512
    assert set(page.locator("#map th [title^=script]").all_text_contents()) == {f"… {n}" for n in range(4)}
    assert "c333" in overlaid(page) and len(overlaid(page)) == 120
    assert page.evaluate("document.documentElement.scrollWidth") <= 1366
    errors = {cell: y for trace in traces(page, "#errors") for cell, y in zip(trace["meta"], trace["y"], strict=True)}
    assert errors["c0"] > 0 and "c1" not in errors
    assert page.locator("#errors .ytick").first.text_content() == "0"
    expect(page.locator("#errors-note")).to_contain_text("Left out: 1 cell")
    page.get_by_role("button", name="Show more").click()
    assert len(rows(page)) == 512


def test_a_cause_shows_its_line_as_text_and_a_cell_its_checks(visit, tmp_path):
    case = cases.Case(cases.HOME / "scripts" / "trainer_divided_twice.py")
    assert sweepgrad("report", case.unpack(tmp_path)).returncode == 0
    line = load(tmp_path).cells[0].causes[0].lines[0]
    assert line.text in case.path.read_text() and line.text in (tmp_path / "summary.md").read_text()
    assert line.site in (status := sweepgrad("status", tmp_path).stdout) and line.text in status
    page = visit(tmp_path)
    expect(page.locator("#findings")).to_contain_text(line.text)
    page.locator("#findings button").first.click()
    expect(page.locator("#chosen")).to_contain_text("gradient: differs")
    expect(page.locator("#chosen")).to_contain_text("ranks: agrees")
