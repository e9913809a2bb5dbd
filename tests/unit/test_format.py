"""A folder written by format 1 opens, whole, in this release. Never regenerate the fixture: add one for each format."""

import json
import shutil

from driving import ROOT, Sweep, causes, sweepgrad

FIXTURE = ROOT / "tests" / "fixtures" / "format-1"


def test_a_format_1_folder_gives_the_results_that_it_was_written_with(tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "moved")
    written = json.loads((FIXTURE / "results.json").read_text())
    (folder / "results.json").unlink()
    assert sweepgrad("report", folder).returncode == 0
    read = Sweep(folder).results
    for old, new in zip(written["cells"] + written["references"], read["cells"] + read["references"], strict=True):
        if old["error"]:
            assert new["error"].pop("log").startswith(str(folder)) and old["error"].pop("log")
        assert old.items() <= new.items()
    assert {cell["verdict"] for cell in read["cells"]} == {"equivalent", "differs", "failed", "skipped"}
    assert "gradient_scale" in sweepgrad("status", folder).stdout and (folder / "report.html").stat().st_size > 10**6


def test_format_1_ledgers_can_be_judged_again(tmp_path):
    for name in ("format-1", "format-1-script"):
        folder = shutil.copytree(FIXTURE.with_name(name), tmp_path / name)
        written = Sweep(folder).cells
        for verdict in folder.glob("cells/*/verdict.json"):
            verdict.unlink()
        assert sweepgrad("report", folder).returncode == 0
        assert [(c["verdict"], causes(c)) for c in Sweep(folder).cells] == [(c["verdict"], causes(c)) for c in written]
