"""Chromium, for the tests of report.html."""

import shutil

import pytest
from browsing import settled


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("there is no chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture(scope="module")
def tab(browser):
    page, trouble = browser.new_page(), []
    page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
    page.on("pageerror", lambda error: trouble.append(error.stack))
    page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
    page.on(
        "request",
        lambda sent: sent.is_navigation_request() or sent.url.startswith("blob:") or trouble.append(sent.url),
    )
    return page, trouble


@pytest.fixture
def visit(tab):
    """Opens a report. Whatever the test then does, the page may log no error and ask for nothing but itself.

    Only the address changes if that report is open already, which saves loading Plotly again.
    """
    page, trouble = tab
    trouble.clear()
    page.set_viewport_size({"width": 1366, "height": 800})

    def visit(folder, view=""):
        page.goto(f"{(folder / 'report.html').as_uri()}#{view}")
        return settled(page)

    yield visit
    assert trouble == []
