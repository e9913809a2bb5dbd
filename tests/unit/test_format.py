"""A folder of each format opens, whole, in this release. Never regenerate a fixture: add one for each format."""

import json
import shutil

import pytest
from driving import ROOT, Sweep, causes, sweepgrad

from sweepgrad import load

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
        assert all(a.items() <= b.items() for a, b in zip(old.pop("causes"), new["causes"], strict=True))
        assert old.pop("config").items() <= new["config"].items() and old.items() <= new.items()
    assert {cell["verdict"] for cell in read["cells"]} == {"equivalent", "differs", "failed", "skipped"}
    assert "gradient_scale" in sweepgrad("status", folder).stdout and (folder / "report.html").stat().st_size > 10**6


@pytest.mark.parametrize("name", ["format-1-script", "format-2", "format-3"])
def test_a_folder_gives_the_results_that_it_was_written_with_and_again_when_rejudged(name, tmp_path):
    folder = shutil.copytree(FIXTURE.with_name(name), tmp_path / "moved")
    written = Sweep(folder).results
    for options in ([], ["--rejudge"]):
        done = sweepgrad("report", *options, folder)
        read = Sweep(folder).results
        assert done.returncode == 0 and read["format"] == written["format"]
        for old, new in zip(written["cells"], read["cells"], strict=True):  # Later releases add fields and keys.
            assert all(a.items() <= b.items() for a, b in zip(old["causes"], new["causes"], strict=True))
            assert old["config"].items() <= new["config"].items()
            same = ("verdict", "metrics", "reason", "notes", "unjudged")
            assert [old[field] for field in same] == [new[field] for field in same]
    assert "Judged again: 0 of" in done.stdout
    assert ("into a new folder" in " ".join(done.stdout.split())) == (name != "format-3")


def test_an_older_cell_that_was_never_judged_says_so(tmp_path):
    folder = shutil.copytree(FIXTURE.with_name("format-2"), tmp_path / "old")
    for verdict in folder.glob("cells/*/verdict.json"):
        verdict.unlink()
    assert {(cell.verdict, "a new folder" in cell.reason) for cell in load(folder).cells} == {("inconclusive", True)}


def test_rejudge_applies_todays_rules_and_a_plain_report_does_not(tmp_path):
    folder = shutil.copytree(FIXTURE.with_name("format-3"), tmp_path / "moved")
    (cell,) = Sweep(folder).cells
    file = folder / "cells" / cell["id"] / "verdict.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"verdict": "failed", "causes": []}))
    assert sweepgrad("report", folder).returncode == 0 and Sweep(folder).cells[0]["verdict"] == "failed"
    done = sweepgrad("report", "--rejudge", folder)
    assert "failed -> differs" in done.stdout and "1 of 2 verdicts changed" in done.stdout
    assert causes(Sweep(folder).cells[0]) == causes(cell) == ["update_differs"]


def test_a_key_that_is_added_to_cell_works_at_once_and_old_folders_still_open(tmp_path):
    """The whole change is one field, in a copy of the package."""
    package = shutil.copytree(ROOT / "sweepgrad", tmp_path / "sweepgrad", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(ROOT / "conf", package / "conf")
    field = '    added_key: str = cell_key("ddp", choice("ddp", "fsdp"), "How the model is spread.", reference="ddp")\n'
    declared = package / "spec" / "cell.py"
    declared.write_text(declared.read_text().replace("    # The run\n", field))

    def with_the_key(*arguments):
        done = sweepgrad(*arguments, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        return done.stdout

    folder = shutil.copytree(FIXTURE, tmp_path / "old")
    with_the_key("report", folder)
    for old, new in zip(Sweep(FIXTURE).cells, Sweep(folder).cells, strict=True):
        assert (new["verdict"], new["metrics"]) == (old["verdict"], old["metrics"])
        assert new["config"].items() >= (old["config"] | {"added_key": "ddp"}).items()
    assert "How the model is spread. Values: ddp, fsdp." in with_the_key("--help")

    # The reference of the new value is the same cell as before the key existed, so a folder that holds it resumes.
    reference, cell = with_the_key("--dry-run", "Added-Key=FSDP").splitlines()[:2]
    before = sweepgrad("--dry-run", cwd=folder).stdout.split()[0]
    assert reference.split() == [before, "run", "reference"] and not cell.startswith(before)


def test_a_folder_with_a_key_from_a_later_release_is_refused(tmp_path):
    plan = json.loads((FIXTURE / "sweep.json").read_text())
    next(iter(plan["entries"].values()))["settings"]["not_yet"] = 1
    (tmp_path / "sweep.json").write_text(json.dumps(plan))
    with pytest.raises(ValueError, match=r"not_yet=\. Upgrade sweepgrad"):
        load(tmp_path)
