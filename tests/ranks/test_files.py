"""A script's runs leave the user's files, and each other's, alone."""

import subprocess
import uuid

import pytest
from driving import SUPPORT, Sweep, command, marked_processes, sweep
from file_operations import contents

MINE = ("best.pt", "model.safetensors", "array.npy", "log.txt", "older/best.pt", "sharded/.metadata", "../beside.pt")
MINE += ("train.log", "wandb/debug.log", "wandb/latest-run")


@pytest.fixture
def work(tmp_path):
    for name in MINE:
        (path := tmp_path / "user" / "work" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    return tmp_path / "user" / "work"


def test_each_run_has_its_own_files_and_leaves_no_process(tmp_path, work, monkeypatch):
    home, temporary, mark = tmp_path / "home", tmp_path / "tmp", uuid.uuid4().hex
    for name, value in {"HOME": home, "TMPDIR": temporary}.items():
        value.mkdir()
        monkeypatch.setenv(name, str(value))
    for name in ("XDG_CACHE_HOME", "TORCH_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("SWEEPGRAD_TEST_MARK", mark)
    before = contents(work.parent, stamps=True)
    options = ["--dir", ".", "--world-size=2", "--device=cpu", "--set=effective_batch=8", "--set=wandb.mode=offline"]
    with open(work / "output.txt", "w") as output:
        arguments = command("audit", *options, SUPPORT / "scripts" / "writes_everywhere.py", "{micro_batch}")
        subprocess.run(arguments, cwd=work, stdout=output, stderr=output, check=False, timeout=300)
    audited = Sweep(work)
    (cell,) = audited.cells
    assert cell["verdict"] == "equivalent", cell["error"] or cell["reason"]
    assert not marked_processes(mark)

    after = contents(work.parent, stamps=True)
    assert [path for path in before if after.get(path) != before[path]] == [str(work), str(work / "wandb")]
    of_the_sweep = {"sweep.json", "results.json", "results.csv", "report.html", "summary.md", "provenance.json"}
    of_the_sweep |= {"wandb.json", "cells", "jobs", "locks"}
    new = {path.name for path in work.iterdir() if str(path) not in before} - of_the_sweep
    assert new == {"output.txt", "unguarded.txt"}
    (warning,) = [remark["text"] for remark in cell["remarks"] if remark["id"] == "unguarded"]
    assert "ran: unguarded.txt. " in warning

    folder = audited.path(cell)
    for name in ("log.txt", "new/worker0", "new/worker1", "new/spawned"):
        assert (folder / "files" / name).read_text() == "mine, and more"
    assert {path.name for path in folder.iterdir() if path.is_dir()} == {"files", "files-elsewhere", "files-deleted"}
    runs = len((work / "unguarded.txt").read_text().split())
    assert runs >= 4 and (home / ".cache/torch/hub/runs").read_text() == "x" * runs
    assert not (home / ".cache/project").exists() and not list(temporary.rglob("left behind"))


def test_a_program_that_misses_the_scripts_file_gets_advice_and_what_it_deleted_is_named(tmp_path):
    (tmp_path / "old.pt").touch()
    (tmp_path / "train.py").write_text(
        "import os, subprocess\nos.mkdir('out')\nsubprocess.run('rm old.pt; LC_ALL=C ls out', shell=True, check=True)"
    )
    done = sweep(tmp_path / "sweep", "script=train.py", "files=protect,in_place", status=1)
    protected = done.cell(files="protect")["error"]["exception"]
    assert "files=in_place" in protected and "while the script ran: old.pt. " in protected
    assert "never stepped" in done.cell(files="in_place")["error"]["exception"] and (tmp_path / "out").is_dir()
