"""Reading report.html in a browser."""

import made_up

from sweepgrad.analysis.reader import Reader
from sweepgrad.folder.store import Store
from sweepgrad.report import write_files


def reported(folder, record, **keys):
    """A made-up sweep with its report."""
    made_up.sweep(folder, record, **keys)
    return write_files(Reader(Store(folder)))


def settled(page):
    page.wait_for_selector("body[aria-busy=false]", timeout=60_000)
    return page


def traces(page, selector="#curves .plot"):
    return settled(page).locator(selector).first.evaluate("plot => plot.data")


def overlaid(page):
    return {cell for trace in traces(page) for cell in trace["meta"]}


def rows(page):
    return settled(page).locator("tr.cell").evaluate_all("rows => rows.map(row => row.dataset.id)")


def drag_to_zoom(page):
    """Gives the left panel's range of x before and after."""
    plot = settled(page).locator("#curves .plot").first
    plot.evaluate("plot => plot.scrollIntoView({block: 'center'})")
    before, area = plot.evaluate("plot => plot.layout.xaxis.range"), plot.locator(".nsewdrag").bounding_box()
    page.mouse.move(area["x"] + 0.3 * area["width"], area["y"] + area["height"] / 2)
    page.mouse.down()
    page.mouse.move(area["x"] + 0.8 * area["width"], area["y"] + area["height"] / 2, steps=2)
    page.mouse.up()
    page.wait_for_url("**/*left_zoom=*")
    return before, settled(page).locator("#curves .plot").first.evaluate("plot => plot.layout.xaxis.range")
