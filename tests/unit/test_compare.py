"""`sweepgrad compare`, in process, on the fixtures and on made-up results."""

import json
import re
import shutil

import pytest
from driving import ROOT
from wandb_sweeps import commit_all

from sweepgrad.cli.compare import main
from sweepgrad.errors import BadInput

FIXTURES = ROOT / "tests" / "fixtures"
SCALE = {"id": "gradient_scale", "kind": "bug", "evidence": "It is 4 times too large.", "fix": "Divide."}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    return tmp_path


@pytest.fixture
def compare(capsys):
    def run(*arguments, status=0):
        assert main([str(argument) for argument in arguments]) == status
        return re.sub(r"\s+", " ", capsys.readouterr().out)

    return run


def cell(keys, config=None, **fields):
    usual = {"verdict": "equivalent", "examples_seen": 64, "hardware": "CPU", "metrics": {"f1": 0.5}}
    usual |= {"samples_per_second": 100.0, "speed_error": 0.01, "peak_memory_bytes": 2**20}
    label = " ".join(f"{key}={value}" for key, value in keys.items())
    return usual | {"label": label, "keys": keys, "config": {"lr": 0.1} | keys | (config or {})} | fields


def sweep(folder, *cells, **provenance):
    found = {"git_commit": None, "cpu": "Xeon", "started_at": "1"} | provenance
    named = [own | {"id": f"{folder}{place}", "provenance": found} for place, own in enumerate(cells)]
    results = {"format": 2, "name": "", "command": "", "varying": list(cells[0]["keys"]), "provenance": found}
    folder.mkdir(parents=True)
    (folder / "results.json").write_text(json.dumps(results | {"cells": named, "references": []}))
    return folder


def test_cells_are_matched_by_their_settings_and_each_kind_of_change_is_shown(compare, home):
    old = sweep(home / "a", *(cell({"world_size": size}) for size in (1, 2, 3)), torch="2.6")
    worse = {"verdict": "differs", "causes": [SCALE], "metrics": {"f1": 0.25}, "peak_memory_bytes": 2**21}
    new = sweep(
        home / "b",
        cell({"world_size": 4}, {"lr": 0.2}),
        cell({"world_size": 2}, {"lr": 0.2}, samples_per_second=50.0, **worse),
        cell({"world_size": 1}, {"lr": 0.2}, samples_per_second=108.0),
        torch="2.7",
    )
    said = compare(old, new / "results.json")
    for words in (
        "torch 2.6 2.7",
        "Settings: 1 difference, apart from the axes. key A B lr 0.1 0.2",
        "2 in both, 1 only in A, 1 only in B",
        "A world_size=3 equivalent B world_size=4 equivalent",
        "world_size=2 equivalent differs: gradient_scale worse New, gradient_scale: It is 4 times too large.",
        "world_size=2 f1 0.5000 0.2500 -0.25 one seed",
        "Speed: 1 of 2 differ",
        "world_size=2 100 50 -50%",
        "world_size=2 1.0 MiB 2.0 MiB +100%",
    ):
        assert words in said
    compare(old, new, "--strict", status=3)
    compare(new, old, "--strict", status=0)


def test_a_metric_is_held_against_its_seeds_and_a_speed_on_other_hardware_is_no_finding(compare, home):
    def cells(shift, speed):
        return [
            cell({"lr": lr, "seed": seed}, metrics={"f1": 0.5 + seed / 100 + shift * lr}, samples_per_second=speed)
            for lr in (0.001, 0.3)
            for seed in range(3)
        ]

    said = compare(sweep(home / "a", *cells(0, 100)), sweep(home / "b", *cells(1, 300), cpu="EPYC"))
    assert "lr=0.3 f1 0.5100 +- 0.01 0.8100 +- 0.01 +0.3 beyond the noise" in said
    assert "lr=0.001 f1 0.5100 +- 0.01 0.5110 +- 0.01 +0.001 within the noise" in said
    assert said.count("+200% other hardware") == 6 and "A ran on Xeon and B on EPYC" in said


def test_an_axis_of_one_sweep_finds_its_value_in_the_other_even_in_a_cell_that_failed(compare, home):
    def nested(depth):
        return {"task_args": {"model": {"depth": depth}}}

    def with_groups(**depths):
        return [cell({"model": name}) | {"config": {"lr": 0.1} | nested(depth)} for name, depth in depths.items()]

    old = with_groups(small=2, large=4)
    error = {"rank": 0, "exception": "OSError: \x1b[31mgone", "traceback": "", "log": ""}
    failed = cell({}, nested(4) | {"lr": None}, verdict="failed", error=error, examples_seen=None, metrics={})
    said = compare(sweep(home / "a", *old), sweep(home / "b", failed), "--strict", status=3)
    assert "task_args.model.depth=4 equivalent failed worse New error: OSError: ?[31mgone" in said
    assert "Settings: the same" in said and "1 in both, 1 only in A" in said
    typed = cell({}, nested(4) | {"weight_decay": 0.1}, command="python -m sweepgrad weight_decay=0.1")
    assert "weight_decay not set 0.1" in compare(home / "a", sweep(home / "typed", typed))
    said = compare(home / "a", sweep(home / "c", *with_groups(large=8, small=2)))
    assert "task_args.model.depth 4 8" in said and "2 in both, matched by model" in said


def test_folders_and_files_of_any_format_are_read(compare, home):
    old, other = (shutil.copytree(FIXTURES / name, home / name) for name in ("format-1", "format-2"))
    said = compare(old / "results.json", old, "--strict")
    assert "not recorded for A or B" in said and "Settings: the same" in said and "Verdicts: the same" in said
    assert "No cell is in both" in compare(old, other, "--strict", status=3)


def test_a_revision_names_the_newest_sweep_that_ran_at_it(compare, home):
    first, second, third = (commit_all(home) for _ in range(3))
    ran = {"older": (first, False), "wanted": (first, False), "edited": (first, True), "only/edited": (second, True)}
    for day, (name, (commit, dirty)) in enumerate(ran.items()):
        sweep(home / "sweeps" / name, cell({}), git_commit=commit, git_dirty=dirty, started_at=str(day))
    said = compare("HEAD~2", second[:7].upper())
    assert "A: sweeps/wanted" in said and "B: sweeps/only/edited" in said and "with uncommitted changes" in said
    with pytest.raises(BadInput, match=rf"No sweep under sweeps ran at main \({third[:10]}\)\. The newest there"):
        compare("HEAD~2", "main")
    sweep(home / "runs", cell({}), git_commit=third)
    assert "B: runs" in compare("sweeps/older", "main", "--in", "runs")


@pytest.mark.parametrize(
    ("text", "words"),
    [(None, "no folder, file or git revision"), ("[1]", "is not a sweep's"), ('{"format": 99}', "Upgrade")],
)
def test_what_is_no_sweep_is_refused(home, text, words):
    if text:
        (home / "x.json").write_text(text)
    with pytest.raises(BadInput, match=words):
        main(["x.json", "x.json"])
