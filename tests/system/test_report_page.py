"""report.html, as a reader meets it in Chromium."""

import copy
import dataclasses
import json
import math
import re
import shutil
import time
from itertools import product
from urllib.parse import quote

import cases
import pairs
import pytest
import wandb_files
from browsing import drag_to_zoom, overlaid, rows, settled, traces
from driving import Sweep, sweep, sweepgrad

from sweepgrad import CellResult, Results, load
from sweepgrad.analysis import best, seeds
from sweepgrad.folder import history
from sweepgrad.folder.files import write_text
from sweepgrad.folder.store import Store
from sweepgrad.report.page import curves, html
from sweepgrad.report.search import best as best_in_words
from sweepgrad.spec.cell import Cell
from sweepgrad.spec.version import VERSION

expect = pytest.importorskip("playwright.sync_api").expect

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
CRASHES = """
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
layer = torch.nn.Linear(1, 1, bias=False)
torch.nn.init.ones_(layer.weight)
model = torch.nn.parallel.DistributedDataParallel(layer)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(9):
    if step == 4 and dist.get_rank() == 1:
        raise ValueError("a bad batch")
    model(torch.ones(4, 1)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.fixture(scope="module")
def ran(browser, tmp_path_factory):
    """Half of the cells fail, one of the others is skipped, and the folder is moved before the report is rebuilt."""
    home = tmp_path_factory.mktemp("report")
    (home / "<i>task.py").write_text(TASK)
    grid = ["+task_args.broken=false,true", "accum_steps=2,10,100", "loss_norm=count,undivided", "steps=8"]
    first = sweep(home / "first", "task='<i>task.py'", "eval_every=4", "wandb.project=mine", *grid, status=1)
    moved = first.folder.rename(home / "moved")
    (moved / "report.html").unlink()
    assert sweepgrad("report", moved).returncode == 0
    return Sweep(moved)


def made_up(folder, keys, rows, **fields):
    """A finished cell with this history, which is named by its keys."""
    name = fields.pop("id", None) or "-".join(map(str, keys.values()))
    history.write(folder / "cells" / name / "history.jsonl", rows, durable=False)
    config = vars(Cell(task_args={"model": {"width": 8}})) | {k: v for k, v in keys.items() if k in vars(Cell())}
    label = " ".join(f"{key}={value}" for key, value in keys.items())
    own = {"id": name, "label": label, "keys": keys, "config": config, "verdict": "equivalent", "effective_batch": 8}
    return CellResult.from_json(own | fields)


def published(results):
    write_text(results.dir / "report.html", html.render(results), durable=False)
    return results


def long_row(step, batch=8, off=0.0):
    """`grad_norm_clipped` is flat for long stretches, and `loss` has its extremes at other steps for each `off`."""
    row = {"step": step, "examples_seen": batch * step, "loss": 2 + math.sin(step * (1 + off)) / 3}
    row |= {"grad_norm_clipped": 1.0 if step < 900 else 0.5} if not off else {"grad_norm_clipped": 0.43 + step % 2 / 9}
    return row | {"lr": 0.1 + 1e-9 * off} | ({"eval/loss": 1 / step + off} if step % 100 == 0 else {})


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    """Long histories, with a flat reference. One cell has two causes, one a doubled batch, and one an idle fault."""
    folder = tmp_path_factory.mktemp("faulty")
    unscale, each, batch = (
        {"id": cause, "kind": kind, "evidence": "It is off.", "fix": "Mend it."}
        for cause, kind in (("clip_before_unscale", "bug"), ("clip_each_micro", "bug"), ("effective_batch", "recipe"))
    )
    grid = {
        "ref": (1, "fp32", "after_sync", "last", []),
        "idle": (1, "fp32", "after_sync", "never", []),
        "harmless": (1, "fp32", "before_unscale", "last", []),
        "both": (2, "fp16", "before_unscale", "last", [unscale, each]),
        "each": (2, "fp32", "each_micro", "last", [each]),
        "half": (1, "fp16", "after_sync", "last", []),
        "doubled": (16, "fp16", "after_sync", "last", [batch]),
    }
    varying, cells = ["world_size", "amp", "clip", "sync"], []
    for place, (name, (*values, causes)) in enumerate(grid.items()):
        steps, size = (650, 16) if name == "doubled" else (1300, 8)
        rows = [long_row(step, size, place / 7) for step in range(1, steps + 1)]
        fields = {"id": name, "reference": "ref", "causes": causes, "verdict": "differs" if causes else "equivalent"}
        fields |= {"samples_per_second": 900 if name == "idle" else 100 + place, "peak_memory_bytes": 2**20 + place}
        cells.append(made_up(folder, dict(zip(varying, values, strict=True)), rows, **fields))
    status = (folder / "cells" / "each" / "history.jsonl").stat()
    earlier = {"steps": [1], "seen": [8], "series": {}, "basis": [VERSION, 600, status.st_size, status.st_mtime_ns]}
    (folder / "cells" / "each" / "curves.json").write_text(json.dumps(earlier))  # as an earlier release left it
    return published(Results(2, "faulty", "", varying, cells, cells[:1], folder))


@pytest.fixture(scope="module")
def search(tmp_path_factory):
    """As with reference=none, best_by=f1 and baseline=lr=0.001: 20 settings with three seeds and many metrics."""
    folder, cells = tmp_path_factory.mktemp("search"), []
    for size, (place, lr), seed in product(range(5), enumerate((0.001, 0.003, 0.01, 0.03)), range(3)):
        f1 = (0.5, 0.9, 0.89, 0.6)[place] - size / 10 + (seed - 1) / 50
        metrics = {"loss": 1 - f1, "loss/aux": 0.1, "f1": f1} | {f"recall_{n}": n / 10 for n in range(9)}
        logged = {f"eval/{name}": value for name, value in metrics.items()}
        rows = [
            {"step": n, "examples_seen": 8 * n, "loss": 2 / n, "loss/aux": 1 / n, "samples_per_second": 50 * n} | logged
            for n in (1, 2)
        ]
        keys = {"model": f"size{size}", "lr": lr, "seed": seed}
        fields = {"metrics": metrics, "loss": 1.0, "baseline": f"size0-0.001-{seed}"}
        fields |= {"metric_changes": {"f1": f1 - 0.5 - (seed - 1) / 50}, "provenance": {"host": f"node{seed}"}}
        fields |= {"verdict": "inconclusive", "remarks": [{"kind": "doubt", "id": "no_reference", "text": "None ran."}]}
        cells.append(made_up(folder, keys, rows, command="python -m sweepgrad reference=none", **fields))
    results = Results(2, "search", "", list(keys), cells, [], folder, {"git_commit": "0a1b2c", "git_dirty": False})
    return published(best.choose(dataclasses.replace(results, seed_groups=seeds.groups(results)), "f1"))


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
    log = page.locator("#findings .failed a", has_text="rank0.log").get_attribute("href")
    assert log.startswith("cells/") and (ran.folder / log).exists()
    assert {"error", "limit"} <= set(page.locator("#table th").all_inner_texts())
    assert all(f"{word}: " in page.inner_text("#words") for word in ("error", "limit", "training loss"))
    assert "default-src 'none'" in page.locator("meta[http-equiv]").get_attribute("content")


def test_choosing_overlays_just_those_cells_and_their_reference(ran, visit):
    page = visit(ran.folder)
    right, wrong = (ran.cell(broken=False, accum_steps=2, loss_norm=norm) for norm in ("count", "undivided"))
    assert len(everything := overlaid(page)) == 5
    tile(page, wrong).click()
    assert overlaid(page) == {wrong["id"], wrong["reference"]}
    assert page.locator("#chosen .command code").inner_text() == wrong["command"]
    assert {"wandb.mode=disabled", "wandb.project=mine"} <= set(wrong["command"].split())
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
        [a["grad_norm"] - b["grad_norm"] for a, b in zip(own, trusted, strict=True)], rel=1e-5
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


def view_of(page):
    """All that a reader can set."""
    return settled(page).evaluate(
        """() => {
        const all = (selector, read) => [...document.querySelectorAll(selector)].map(read);
        return {
            inputs: all("#search, select", input => input.value),
            pressed: all("[aria-pressed=true]", button => button.textContent),
            sort: all("[aria-sort]", heading => heading.textContent + heading.ariaSort),
            rows: all("#table tbody tr", row => row.dataset.id ?? "open"),
            map: all("#axes button", button => button.textContent),
            plots: all("#curves .plot", ({data, layout}) => data && [data.map(t => t.meta), layout.xaxis.range]),
        };
    }"""
    )


def test_the_view_survives_a_reload_back_and_forward(faulty, visit):
    page = visit(faulty.dir)
    views = [view_of(page)]
    for act in (
        lambda: page.locator("#search").press_sequentially("amp=fp16"),
        lambda: page.click("#verdicts .bug"),
        lambda: page.click(".tile[data-id=both]"),
        lambda: page.locator("#table").get_by_role("button", name="samples/s").click(),
        lambda: page.get_by_role("button", name="Open").click(),
        lambda: page.click("#axes button"),
        lambda: page.get_by_label("Metric", exact=True).first.select_option("grad_norm_clipped"),
        lambda: page.get_by_label("Scale", exact=True).first.select_option("difference"),
        lambda: page.select_option("#axis", "steps"),
        lambda: drag_to_zoom(page),
    ):
        act()
        views.append(view_of(page))
        assert views[-1] != views[-2]
    page.reload()
    assert view_of(page) == views[-1]
    page.go_back()
    assert view_of(page) == views[-2]
    page.evaluate(f"new Promise(done => (onpopstate = () => done(), history.go({2 - len(views)})))")
    assert view_of(page) == views[0]
    page.go_forward()
    assert view_of(page) == views[1]


def test_a_damaged_address_gives_the_plain_view(faulty, visit):
    page = visit(faulty.dir)
    plain = view_of(page)
    names = "verdicts chosen open sort rows across x left right left_scale left_zoom costs_zoom findings".split()  # noqa: SIM905
    for value in ("__proto__", quote(MARKUP), "%E0%A4%A,,-1", "0,1e999,NaN,1"):
        assert view_of(visit(faulty.dir, "&".join(f"{name}={value}" for name in [*names, value]))) == plain
    visit(faulty.dir, "left_scale=log&left_zoom=-1e308,1e308,-1e9,1e9&chosen=gone,each")
    assert overlaid(page) == {"ref", "each"}
    visit(faulty.dir, f"filter={quote(MARKUP)}")
    assert page.input_value("#search") == MARKUP and rows(page) == [] and page.locator("img").count() == 0


def test_the_filter_reads_keys_as_they_are_typed(faulty, visit):
    page, everything = visit(faulty.dir), " ".join(cell.id for cell in faulty.cells)
    for typed, passing, said in (
        ("world_size=2,amp=fp16", "both", ""),
        ("world_size=1,2 amp=fp16", "both half", ""),
        ("World_Size = 1, 2.0, AMP='fp16',", "both half", ""),
        ("cause=unscale", "both", ""),
        ("cause=each_micro,batch", "both each doubled", ""),
        ("world_size=2 amp=fp16 or sync=never", "idle both", ""),
        ('clip="each_micro","before_unscale" amp=fp32', "harmless each", ""),
        ("unscale", "harmless both", ""),
        ("verdict=differs,amp!=fp16", "each", ""),
        ("steps=100 width=8 +task_args.model.width=8 lr=none", everything, ""),
        ("wrld_size=2", "", "There is no key wrld_size. Try: world_size, amp"),
        ("world_size=3,16", "doubled", "No cell has world_size=3. Its values are: 1, 2, 16."),
        ("cause=never", "", "No cell has cause=never."),
        ("world_size=2 and amp=fp16", "both", ""),
        ("world_size=2 && amp=fp16 || sync=never", "idle both", ""),
        ("amp=fp16 AND not cause=batch", "both half", ""),
        ("world_size>2", "doubled", ""),
        ("world_size >= 2,world_size<16", "both each", ""),
        ("samples/s>500", "idle", ""),
        ("world_size>1e2", "", "No cell has world_size>1e2. It goes from 1 to 16."),
        ("world_size>many", "", "> needs a number"),
        ("amp>1", "", "No cell has a number for amp."),
        ("not wrld_size>1", "", "There is no key wrld_size."),
        ("samples/s=900", "", "samples/s is measured, so compare it with < or >."),
        ("amp:fp16", "", "No cell has amp:fp16 in its values"),
        ("(amp=fp16 or sync=never)", "", "Brackets are not read."),
        ("world_size=16 amp=fp32", "", "No cell matches all of this at once."),
    ):
        # Read at once, and not after the plots: they are drawn only when the words stop changing.
        found = page.evaluate(
            """typed => {
            history.replaceState(null, "", "#filter=" + encodeURIComponent(typed));
            dispatchEvent(new PopStateEvent("popstate"));
            return [[...document.querySelectorAll("tr.cell")].map(row => row.dataset.id).join(" "),
                    document.getElementById("filter-note").innerText];
        }""",
            typed,
        )
        assert found[0] == passing and found[1].startswith(said) and bool(found[1]) == bool(said), typed


@pytest.mark.parametrize(("axis", "along"), [("steps", "step"), ("seen", "examples_seen")])
def test_minus_the_reference_is_the_true_difference_however_curves_are_thinned(faulty, visit, axis, along):
    logged = {cell.id: list(Store(faulty.dir).cell(cell.id).history()) for cell in faulty.cells}
    trusted = {row[along]: row for row in logged["ref"]}
    for pair in (("loss", "grad_norm_clipped"), ("lr", "eval/loss")):
        view = f"left={pair[0]}&right={pair[1]}&left_scale=difference&right_scale=difference&x={axis}"
        page = visit(faulty.dir, f"{view}&chosen=each,doubled")
        drawn = page.locator("#curves .plot").evaluate_all(
            "all => all.map(p => p.data.map(t => [t.meta[0], t.x, t.y]))"
        )
        for curve, panel in zip(pair, drawn, strict=True):
            assert [cell for cell, _, _ in panel] == ["ref", "each", "doubled"]
            for cell, xs, ys in panel:
                both = (row for row in logged[cell] if curve in row and curve in trusted.get(row[along], ()))
                truth = {row[along]: row[curve] - trusted[row[along]][curve] for row in both}
                assert ys == pytest.approx([truth[x] for x in xs], rel=1e-5, abs=0) and len(xs) <= 600
                assert (xs[0], xs[-1]) == (min(truth), max(truth))
                assert (min(ys), max(ys)) == pytest.approx((min(truth.values()), max(truth.values())), rel=1e-5)


def test_a_kept_difference_follows_a_reference_that_grows(tmp_path):
    own, reference = Store(tmp_path).cell("own"), Store(tmp_path).cell("reference")
    history.write(own.history_file, [{"step": step, "loss": loss} for step, loss in enumerate((5, None, 1e308, 7))])

    def minus():
        return curves.Curves(50).of(own, {"reference": reference})["minus"]

    assert minus() == {}
    for losses, truth in (((1, 2), [4, None]), ((1, 2, -1e308, 4), [4, None, None, 3])):
        history.write(reference.history_file, [{"step": step, "loss": loss} for step, loss in enumerate(losses)])
        assert minus()["reference"]["steps"]["series"]["loss"][0] == truth


def test_a_cell_is_drawn_under_each_cause_and_a_saved_picture_has_the_legend(faulty, visit):
    page = visit(faulty.dir, "right=eval/loss")
    under = {(trace["meta"][0], trace["name"]) for trace in traces(page) if trace["meta"][0] in ("both", "each")}
    assert under == {("both", "clip_before_unscale"), ("both", "clip_each_micro"), ("each", "clip_each_micro")}
    for place in (".tile[data-id=both]", "tr[data-id=both]"):
        assert all(cause in page.inner_text(place) for cause in ("clip_before_unscale", "clip_each_micro"))
    legend = page.locator("#curves .plot").last.evaluate(
        """async plot => {
        const svg = await Plotly.toImage(plot, {format: "svg", imageDataOnly: true, width: null, height: null});
        const picture = new DOMParser().parseFromString(svg, "image/svg+xml");
        return [...picture.querySelectorAll(".legendtext")].map(text => text.textContent);
    }"""
    )
    assert legend == ["reference", "equivalent", "effective_batch", "clip_before_unscale", "clip_each_micro"]


def test_a_fault_that_cannot_act_is_not_the_fastest_unwarned(faulty, visit):
    page = visit(faulty.dir, "sort=-samples_per_second&open=idle")
    assert rows(page)[0] == "idle"
    warned = page.locator("tr.cell", has=page.locator(".fault"))
    assert warned.locator(".fault").all_inner_texts() == ["⚠ sync=never is a fault", "⚠ clip=before_unscale is a fault"]
    expect(warned.first).to_contain_text("⚠ 900")
    expect(page.locator("tr.open")).to_contain_text("sync=never is wrong on purpose: every micro-batch runs inside")
    assert page.locator(".tile", has_text="⚠").count() == 2
    assert [trace["meta"] for trace in traces(page, "#costs") if "⚠" in trace["name"]] == [["idle", "harmless"]]
    assert "recipe" not in page.inner_text("body")


def test_a_double_click_undoes_a_zoom_and_removes_no_cell(faulty, visit):
    page = visit(faulty.dir, "chosen=each&left=eval/loss")
    whole, zoomed = drag_to_zoom(page)
    assert whole[0] < zoomed[0] < zoomed[1] < whole[1]
    plot = page.locator("#curves .plot").first
    point = plot.locator(".scatterlayer .trace").last.locator(".point").nth(6).bounding_box()
    place = point["x"] + point["width"] / 2, point["y"] + point["height"] / 2
    page.mouse.move(*place)
    expect(plot.locator(".hovertext")).to_contain_text("clip_each_micro")
    page.wait_for_timeout(500)  # Or the drag would count as the first of the two clicks.
    page.mouse.dblclick(*place)
    page.wait_for_timeout(700)  # A single click takes effect after 500 ms.
    assert overlaid(page) == {"ref", "each"} and "zoom" not in page.url
    assert plot.evaluate("plot => plot.layout.xaxis.range") == whole


def test_a_search_shows_its_best_its_seeds_its_baseline_and_where_it_ran(search, visit):
    page = visit(search.dir)
    expect(page.locator("#answer")).to_contain_text(best_in_words(search))
    expect(page.locator("#findings")).to_have_text(
        "No fault was found, but 60 cells had no reference to be compared with."
    )
    first, second, *others = (" ".join(row.split()) for row in page.locator("tr.setting").all_inner_texts())
    assert first.startswith("size0 0.003") and "0.9 ± 0.02" in first and "★ best" in first
    assert "0.89 ± 0.02" in second and "within the noise" in second and len(others) == 18
    expect(page.locator("#setting")).to_contain_text("The baseline is model=size0 lr=0.001")
    expect(page.locator("#provenance dd")).to_have_text(["0a1b2c", "false"])
    headings = page.locator("#table th").all_inner_texts()
    assert {"training loss", "held-out loss", "held-out f1", "held-out recall_8"} <= set(headings)

    page.locator("#answer button").click()
    assert overlaid(page) == {f"size0-{lr}-{seed}" for lr in (0.001, 0.003) for seed in range(3)}
    for text in ("held-out f1 0.92 (+0.4 against the baseline)", "host: node2"):
        expect(page.locator("#chosen")).to_contain_text(text)
    scales = page.get_by_label("Scale", exact=True).first.locator("option").all_text_contents()
    assert scales == ["linear scale", "log scale", "minus the baseline"]
    for view, title, values in (
        ("left=loss/aux", "training loss: aux", [1, 0.5]),
        ("left=eval/loss/aux", "held-out loss: aux", [0.1, 0.1]),
        ("left=samples_per_second", "samples per second", [50, 100]),
        ("left=eval/f1&left_scale=baseline", "held-out f1 − baseline", [0.4, 0.4]),  # noqa: RUF001
    ):
        visit(search.dir, f"chosen=size0-0.003-0&{view}")
        assert traces(page)[-1]["y"] == values and page.locator("#curves .ytitle").first.text_content() == title


@pytest.mark.parametrize("width", [1024, 400])
def test_buttons_and_headings_stay_on_screen(search, visit, width):
    page = visit(search.dir, "chosen=size0-0.003-0&open=size0-0.003-0")
    page.set_viewport_size({"width": width, "height": 600})
    astray = """() => [...document.querySelectorAll("button, select, input")]
        .filter(control => control.getBoundingClientRect().right > innerWidth).map(control => control.outerHTML)"""
    deadline = time.monotonic() + 30
    while found := settled(page).evaluate(astray):  # The page hears of its new width with the next frame.
        assert time.monotonic() < deadline, found
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    for table in ("#table", "#seeds", "#map"):
        seen = page.locator(table).evaluate(
            """async table => {
            scrollBy(0, table.getBoundingClientRect().top + 100);
            await new Promise(requestAnimationFrame);
            const heading = [...table.querySelectorAll("thead th")].findLast(th => th.textContent);
            const {x, y, width, height} = heading.getBoundingClientRect();
            return heading.contains(document.elementFromPoint(x + width / 2, y + height / 2));
        }"""
        )
        assert seen, table


def test_text_that_holds_html_stays_text(ran, visit, tmp_path):
    document = ran.results | {"name": MARKUP, "question": MARKUP, "see_also": MARKUP, "provenance": {MARKUP: MARKUP}}
    for cell in document["cells"] + document["references"]:
        cell["keys"]["loss_norm"] += "<i>x</i>%{y}"
        cell["notes"], cell["timing_caveat"] = [MARKUP], MARKUP
        cell["remarks"] = [{"kind": "note", "id": "some_id", "text": MARKUP}]
    page = visit(rebuilt(ran, tmp_path, document))
    assert page.title().startswith(MARKUP)
    for selector in ("h1", "#answer h2", "#answer .note", "#findings", "#remarks", "#provenance"):
        expect(page.locator(selector)).to_contain_text(MARKUP)
    cell = ran.cell(broken=False, accum_steps=2, loss_norm="count")
    tile(page, ran.where(broken=True, accum_steps=2)[0]).click()
    tile(page, cell).click()
    for text in (MARKUP, "<i>task.py", "<i>score</i>"):
        expect(page.locator("#chosen")).to_contain_text(text)
    assert settled(page).locator("#curves .ytitle").last.text_content() == "held-out <i>score</i>"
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
    assert page.locator("#curves .plot.empty").count() == 2

    lines = (
        '{"step": 1, "grad_norm": 2.0}\n{"step": 2, "grad_norm": null}\n{"step": 3, "grad_norm": 1.0}\n{"step": 4, "g'
    )
    write_text(tmp_path / "cells" / "lone" / "history.jsonl", lines)
    rebuilt(ran, tmp_path, document)
    page.reload()
    assert [(curve["x"], curve["y"]) for curve in traces(page)] == [([1, 2, 3], [2, None, 1])]
    expect(page.locator("tr.cell")).to_contain_text("not finished")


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
    assert page.locator("#map").evaluate("map => map.scrollWidth <= map.clientWidth")
    errors = {cell: y for trace in traces(page, "#errors") for cell, y in zip(trace["meta"], trace["y"], strict=True)}
    assert errors["c0"] > 0 and "c1" not in errors
    assert page.locator("#errors .ytick").first.text_content() == "0"
    expect(page.locator("#errors-note")).to_contain_text("Left out: 1 cell")
    page.get_by_role("button", name="Show more").click()
    assert len(rows(page)) == 512


def test_an_audit_shows_its_script_its_logs_its_line_and_its_checks(visit, tmp_path):
    case = cases.Case(cases.HOME / "scripts" / "trainer_divided_twice.py")
    cases.run([case], tmp_path)
    store = Store(tmp_path)
    logs = list(tmp_path.glob("cells/*/*rank*.log"))
    line = load(tmp_path).cells[0].causes[0].lines[0]
    assert line.text in case.path.read_text() and line.text in (tmp_path / "summary.md").read_text()
    assert line.site in (status := sweepgrad("status", tmp_path).stdout) and line.text in status
    page = visit(tmp_path)
    assert page.title() == "trainer_divided_twice.py · sweepgrad"
    expect(page.locator("h1")).to_contain_text("trainer_divided_twice.py")
    store.check_reports()
    links = page.locator("header a").evaluate_all("links => links.map(link => link.getAttribute('href'))")
    assert sorted(links) == sorted(str(log.relative_to(tmp_path)) for log in logs)
    expect(page.locator("#findings")).to_contain_text(line.text)
    expect(page.locator("#tally")).to_contain_text("Verdict: differs.")
    expect(page.locator("#map")).to_be_hidden()
    answers = {
        row.locator("th").inner_text(): row.locator(".badge").inner_text()
        for row in page.locator("#checks tbody tr").all()
    }
    assert (answers["gradient"], answers["ranks in sync"]) == ("✕ failed", "✓ passed")
    assert len(answers) == sum(check.answer != "does not apply" for check in load(tmp_path).cells[0].checks)
    page.get_by_role("button", name="Open").last.click()
    expect(page.locator("tr.open")).to_contain_text(
        re.compile(r"The check of the gradient found a relative error of 0\.\d+\. More")
    )


def test_a_script_that_crashed_has_a_curve_of_the_updates_that_it_made(visit, tmp_path):
    (tmp_path / "crashes.py").write_text(CRASHES)
    done = sweep(tmp_path / "sweep", "script=crashes.py", "world_size=2", "reference=none", status=1)
    (curve,) = traces(visit(done.folder))
    assert curve["x"] == [1, 2, 3] and curve["y"] == pytest.approx([1, 0.64, 0.4096]) and "failed" in curve["name"]


def test_two_commands_stand_side_by_side(visit, tmp_path):
    old, new = pairs.write("no_decay", tmp_path)
    (tmp_path / "old.py").rename(tmp_path / "<b>old.py")
    other = old.replace("old.py", "'<b>old.py'")
    assert sweepgrad("audit", "--dir=sweep", "--against", other, *new.split(), cwd=tmp_path).returncode == 0
    page = visit(tmp_path / "sweep")
    expect(page.locator("#commands tr.differs")).to_have_text(
        re.compile(r"weight_decay0new.py:\d+0.001<b>old.py:\d+differs")
    )
    page.locator("#commands summary").click()
    expect(page.locator("#commands details")).to_contain_text("stem.weight = 0.weight")
    expect(page.locator("#reference")).to_have_text("the other command")
    expect(page.locator("tr.cell .badge.skipped")).to_have_text("the other command")
    (run,) = [
        run for run in wandb_files.offline_runs(tmp_path / "sweep").values() if run.summary["verdict"] == "differs"
    ]
    assert run.summary["differs_in"] == "weight_decay"
