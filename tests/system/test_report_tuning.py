"""The page of `sweepgrad tune`."""

import made_up
import pytest
from browsing import traces

from sweepgrad.analysis.reader import Reader
from sweepgrad.analysis.tuning import Candidate, TuneResult
from sweepgrad.folder.store import Store
from sweepgrad.report import write_files
from sweepgrad.results import Config

expect = pytest.importorskip("playwright.sync_api").expect

MIB = 2**20
COMMAND = "python -m sweepgrad task=digits accum_steps=2"


def test_every_layout_is_shown_with_its_outcome_and_the_answers_speed(visit, tmp_path):
    swept = made_up.sweep(tmp_path, lambda cell: {"samples_per_second": 22_948}, accum_steps=[1, 2, 4])
    cells = {cell.config.accum_steps: cell.id for cell in swept.cells}

    def layout(accum_steps, outcome, speed, reason=None):
        settings = Config(world_size=1, accum_steps=accum_steps, amp="fp32", sync="last", parallel="ddp", compile=False)
        label, memory = f"accum_steps={accum_steps}", 8 * MIB // accum_steps
        return Candidate(
            label, settings, 64 // accum_steps, outcome, reason, speed, memory, cells.get(accum_steps), None
        )

    tried = [layout(1, "too_large", 15_000, "It took <b>8 MiB</b>."), layout(2, "best", 13_759)]
    tried += [layout(4, "slower", 9_000), layout(8, "not_verified", 4_000)]
    seconds = {"data": 0.001, "compute": 0.006, "communication": 0.0, "optimizer": 0.003}
    TuneResult(tmp_path, 64, 5 * MIB, tried, command=COMMAND, seconds=seconds).save()
    write_files(Reader(Store(tmp_path)))

    page = visit(tmp_path)
    expect(page.locator("#layouts .badge")).to_have_text(["▲ too large", "★ best", "↓ slower", "~ not verified"])
    expect(page.locator("#layouts")).to_contain_text("It took <b>8 MiB</b>.")
    assert set(page.locator(".badge.equivalent:visible, .tile.equivalent:visible").all_inner_texts()) == {"★ best"}
    for place in ("#answer", "#layouts .best", f"tr[data-id='{cells[2]}']"):
        expect(page.locator(place)).to_contain_text("13,759")
    assert "22,948" not in page.inner_text("body")
    assert {trace["name"]: trace["y"] for trace in traces(page, "#costs")}["not verified"] == [4_000]
    summary = (tmp_path / "summary.md").read_text()
    assert "4 layouts: 1 best" in summary and "~4,000" in summary and "too large" in summary

    widths = [
        part.evaluate("part => part.getBoundingClientRect().width") for part in page.locator(".shares span").all()
    ]
    assert [width / sum(widths) for width in widths] == pytest.approx([0.1, 0.6, 0, 0.3], abs=0.005)
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.locator("#answer").get_by_role("button", name="Copy").click()
    expect(page.locator("#answer button")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == COMMAND
