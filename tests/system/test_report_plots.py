"""The curves in report.html: references, differences, diverged runs, seeds, smoothing, the legend and the theme."""

import statistics

import pytest
from browsing import drag_to_zoom, reported, rows, settled, traces
from made_up import differs

expect = pytest.importorskip("playwright.sync_api").expect

STEPS = 2400
EVALUATED = {1: (0, 6, 12, 18, 24), 2: (0, 6, 9, 15, 24)}  # by world_size


@pytest.fixture(scope="module")
def grid(tmp_path_factory):
    """Three added references. Each cell is evaluated at other steps than its own, and one lies on another's curve."""

    def record(cell):
        level = 100 * cell.lr + (cell.world_size > 1)
        history = [{"step": step, "examples_seen": 8 * step, "loss": level + 1 / (1 + step)} for step in range(25)]
        for step in EVALUATED[cell.world_size]:
            history[step]["eval/loss"] = level * step
        return {"history": history} | (differs("gradient_scale") if cell.world_size > 1 else {})

    return reported(tmp_path_factory.mktemp("grid"), record, world_size=2, accum_steps=[1, 2], lr=[0.01, 0.02, 0.03])


def search_loss(lr, seed, step):
    """It has a spike in every tenth step, so that the middle of its extremes is far from its mean."""
    if lr == 3:
        return 2.0 if step == 1 else 1e4 if seed or step < 9 else None
    return 1 - lr + seed / 100 + (step % 10 == 0)


@pytest.fixture(scope="module")
def search(tmp_path_factory):
    def record(cell):
        losses = {step: search_loss(cell.lr, cell.seed, step) for step in range(1, STEPS + 1)}
        history = [{"step": step, "loss": loss, "val/f1": None} for step, loss in losses.items()]
        for row in history[399::400]:
            row["val/f1"] = cell.lr % 3 + cell.seed / 100
        return {"history": history, "loss": losses[STEPS], "metrics": {"val/f1": history[-1]["val/f1"]}}

    keys = {"lr": [0.1, 0.3, 0.5, 3], "seed": [0, 1, 2], "best_by": "max:val/f1", "baseline": "lr=0.1"}
    return reported(tmp_path_factory.mktemp("search"), record, **keys)


def ids(results, **keys):
    return [cell.id for cell in results.cells if cell.keys.items() >= keys.items()]


def lines(page, selector="#curves .plot"):
    """Those that the legend names, by name."""
    return {trace["name"].replace("<br>", " "): trace for trace in traces(page, selector) if trace["showlegend"]}


def y_range(page):
    return settled(page).locator("#curves .plot").first.evaluate("plot => plot._fullLayout.yaxis.range")


def test_each_reference_is_told_apart_and_paired_with_its_cells(grid, visit):
    page = visit(grid.dir)
    drawn = {trace["meta"][0]: trace | {"name": name} for name, trace in lines(page).items()}
    assert len({drawn[cell.id]["line"]["color"] for cell in grid.references}) == 3
    for cell in grid.cells:
        own, reference = drawn[cell.id], drawn[cell.reference]
        tag, _, label = reference["name"].partition(": ")
        assert label == f"reference lr={cell.config.lr}" and own["name"].endswith(f"(against {tag})")
        assert own["line"]["color"] == reference["line"]["color"]
        for row in (cell.id, cell.reference):
            expect(page.locator(f"tr[data-id='{row}']")).to_contain_text(tag)
    assert len({(trace["line"]["color"], trace["line"]["dash"]) for trace in drawn.values()}) == len(drawn) == 9
    assert "R3: reference lr=0.03" in lines(visit(grid.dir, f"chosen={grid.cells[-1].id}"))


def test_no_line_joins_a_difference_over_points_that_have_no_partner(grid, visit):
    view = f"chosen={grid.cells[0].id}&left=eval/loss&left_scale=difference&right=loss&right_scale=difference"
    page = visit(grid.dir, view)
    apart, paired = (traces(page, f"#curves > div:nth-child({place}) .plot")[-1] for place in (1, 2))
    assert (apart["mode"], apart["x"], apart["y"]) == ("markers", [0, 6, 24], [0, 6, 24])
    assert paired["mode"] == "lines" and paired["y"] == [1] * len(paired["x"])
    expect(page.locator("#curves .note").first).to_contain_text("Dots are not joined")


def test_counts_tell_added_references_from_cells(grid, visit):
    page = visit(grid.dir)
    expect(page.locator("#setting")).to_contain_text("The sweep added 3 references")
    page.get_by_label("Choose all that pass the filter").check()
    expect(page.locator("#count")).to_have_text("6 cells and 3 references chosen")
    expect(visit(grid.dir, "filter=lr=0.01").locator("#count")).to_have_text("2 of 6 cells and 1 reference")
    assert len(rows(page)) == 3
    expect(page.locator("#errors-note")).to_contain_text("Left out: 2 cells and 1 reference")


def test_a_diverged_run_is_marked_and_sets_no_axis(search, visit):
    page, diverged = visit(search.dir), sorted(ids(search, lr=3))
    low, high = y_range(page)
    assert 0 < low < 0.5 and 1 < high < 2
    assert "lr=3.0: diverged" in lines(page)
    expect(page.locator("#findings h3")).to_have_text(["diverged"])
    assert sorted(tile.get_attribute("data-id") for tile in page.locator(".tile.diverged").all()) == diverged
    assert page.locator(".tile.equivalent").count() == 9
    expect(page.locator("tr.setting", has_text="diverged")).to_have_count(1)
    page.click("#verdicts .diverged")
    assert sorted(rows(page)) == diverged and page.locator("tr.cell .equivalent").count() == 0
    assert y_range(visit(search.dir, "left_scale=log"))[1] < 1
    assert y_range(visit(search.dir, "left_scale=baseline"))[1] < 1


def test_chosen_settings_keep_their_colour_as_a_mean_with_a_band(search, visit):
    page = visit(search.dir)
    colours = {name: trace["line"]["color"] for name, trace in lines(page).items()}
    for lr in ("0.3", "0.5"):
        page.locator("tr.setting", has=page.get_by_title(lr, exact=True)).get_by_role("checkbox").check()
    assert {name: trace["line"]["color"] for name, trace in lines(page).items()}.items() < colours.items()
    right = "#curves > div:nth-child(2) .plot"
    mean = lines(page, right)["lr=0.5"]
    (band,) = (trace for trace in traces(page, right) if trace["name"] == "lr=0.5" and trace.get("fill"))
    assert mean["x"] == [400, 800, 1200, 1600, 2000, 2400] and mean["y"] == pytest.approx([0.51] * 6)
    assert (min(band["y"]), max(band["y"])) == pytest.approx((0.5, 0.52))
    truth = statistics.fmean(search_loss(0.5, seed, step) for seed in range(3) for step in range(1, STEPS + 1))
    assert statistics.fmean(lines(page)["lr=0.5"]["y"]) == pytest.approx(truth, abs=0.005)
    expect(page.locator("tr.setting", has_text="★ best").locator("small")).to_have_text("+0.4")

    page.select_option("#seeds-mode", "each")
    seeds = [trace for trace in traces(page) if trace["name"] == "lr=0.5"]
    assert [trace["line"]["color"] for trace in seeds] == [colours["lr=0.5"]] * 3


def test_smoothing_gives_the_mean_of_a_curve_that_was_thinned(search, visit):
    (cell,) = ids(search, lr=0.5, seed=0)
    page = visit(search.dir, f"chosen={cell}")
    assert set(traces(page)[-1]["y"]) == {0.5, 1.5}
    page.locator("#smoothing").fill("6")
    raw, _, smooth = traces(page)
    assert set(raw["y"]) == {0.5, 1.5} and raw["opacity"] < 0.5
    assert smooth["y"] == pytest.approx([0.6] * len(smooth["x"]), abs=0.01) and "smoothing=6" in page.url


def test_a_click_on_the_legend_hides_a_curve_and_its_band(search, visit):
    def hidden():
        return [trace["name"] for trace in traces(page) if trace["visible"] == "legendonly"]

    page = visit(search.dir)
    entry = page.locator("#curves .plot").first.locator(".legend .traces", has_text="lr=0.5")
    entry.click()
    page.wait_for_url("**/*left_hidden=*")
    assert hidden() == ["lr=0.5"] * 2 and y_range(page)[0] > 0.6
    page.go_back()
    assert hidden() == []


def test_a_zoom_ends_when_the_cells_change(search, visit):
    for act in (lambda page: page.locator(".tile").first.click(), lambda page: page.fill("#search", "lr<1")):
        page = visit(search.dir, "x=steps")
        whole, zoomed = drag_to_zoom(page)
        act(page)
        now = settled(page).locator("#curves .plot").first.evaluate("plot => plot.layout.xaxis.range")
        assert "zoom" not in page.url and now[0] < zoomed[0] and now[1] == pytest.approx(whole[1], rel=0.05)


def test_the_page_is_dark_when_the_system_is_unless_the_reader_chooses(search, visit):
    def brightness():
        colours = settled(page).evaluate(
            """() => [document.body, ...document.querySelectorAll(".card, .tile, .plot .main-svg:first-child")]
                .map(element => getComputedStyle(element).backgroundColor.match(/\\d+/g).slice(0, 3).map(Number))"""
        )
        return {statistics.fmean(colour) > 128 for colour in colours}

    page = visit(search.dir)
    assert brightness() == {True}
    page.emulate_media(color_scheme="dark")
    page.wait_for_selector("html.dark")
    assert brightness() == {False}
    page.select_option("#theme", "light")
    assert brightness() == {True}
    page.emulate_media(color_scheme="light")
