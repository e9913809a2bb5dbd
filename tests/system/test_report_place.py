"""report.html keeps the reader's place: what they touch stays in sight, open and focused."""

import pytest
from browsing import reported, settled
from made_up import differs

expect = pytest.importorskip("playwright.sync_api").expect


@pytest.fixture(scope="module")
def grid(tmp_path_factory):
    """Its map is higher than the window. The cells of seed 0 have failed."""

    def record(cell):
        if cell.seed == 0:
            return {"error": {"rank": 0, "exception": "ValueError", "traceback": "File train.py", "log": "rank0.log"}}
        history = [{"step": step, "loss": cell.seed + step / 100, "eval/loss": cell.seed} for step in range(1, 9)]
        return {"history": history} | (differs("gradient_scale") if cell.accum_steps > 1 else {})

    return reported(tmp_path_factory.mktemp("place"), record, accum_steps=[1, 2], seed=range(24))


def top(element):
    return element.bounding_box()["y"]


def test_a_curve_that_is_clicked_stays_where_it_is(grid, visit):
    page = visit(grid.dir, "left=eval/loss&filter=seed=1,2&seeds=each")
    plot = page.locator("#curves .plot").first
    # With the end of the map in sight, the browser by itself would keep that still.
    plot.evaluate("plot => scrollBy(0, plot.getBoundingClientRect().top - 300)")
    before, point = top(plot), plot.locator(".scatterlayer .trace").last.locator(".point").nth(3).bounding_box()
    page.mouse.click(point["x"] + point["width"] / 2, point["y"] + point["height"] / 2, delay=100)
    expect(page.locator("#chosen article")).to_have_count(1)
    settled(page)
    assert top(plot) == pytest.approx(before, abs=2)


def test_ticking_a_box_keeps_its_place_its_focus_and_an_open_traceback(grid, visit):
    failed = next(cell for cell in grid.cells if cell.error)
    page = visit(grid.dir, f"open={failed.id}")
    page.locator("tr.open summary").click()
    box = page.locator("tr.open + tr input")
    box.focus()
    before = top(box)
    page.keyboard.press("Space")
    expect(settled(page).locator("#chosen article")).to_have_count(1)
    expect(box).to_be_checked()
    expect(box).to_be_focused()
    assert top(box) == pytest.approx(before, abs=2)
    expect(page.locator("tr.open pre")).to_be_visible()
    for button in (page.locator("#table th button").first, page.locator("#axes button").first):
        button.click()
        expect(button).to_be_focused()
    expect(page.locator("tr.open pre")).to_be_visible()


def test_nothing_shows_through_the_heading_of_the_map(grid, visit):
    page = visit(grid.dir, "across=accum_steps")
    page.set_viewport_size({"width": 1366, "height": 500})
    page.locator("#map-section").evaluate("section => section.scrollIntoView()")
    pictures = []
    for scrolled in (60, 75):
        assert page.locator("#map").evaluate("(map, to) => (map.scrollTop = to, map.scrollTop)", scrolled) == scrolled
        pictures.append(page.screenshot(clip=page.locator("#map thead").bounding_box()))
    assert pictures[0] == pictures[1]


def test_a_shared_address_opens_at_what_it_is_about(grid, visit):
    cell = grid.cells[30]
    page = visit(grid.dir)
    page.goto("about:blank")
    for view, subject in (
        (f"chosen={cell.id}&open={cell.id}", f"tr[data-id='{cell.id}']"),
        (f"chosen={cell.id}&left_scale=log", "#curves"),
        ("filter=seed=3", "#map"),
    ):
        assert 0 < top(visit(grid.dir, view).locator(subject)) < 200, view
