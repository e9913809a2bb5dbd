"""What is recorded of the code and the machine, and results.csv. No rank starts."""

import csv
import io
import shutil
import sys
from dataclasses import replace

import pytest
from driving import ROOT
from wandb_sweeps import commit_all, git

from sweepgrad import load
from sweepgrad.analysis.reader import Reader
from sweepgrad.errors import BadInput
from sweepgrad.folder import provenance
from sweepgrad.folder.files import read_json, write_json
from sweepgrad.folder.git import without_credentials
from sweepgrad.folder.plan import Entry, Plan
from sweepgrad.folder.round import Round
from sweepgrad.folder.store import Store, written_by_a_sweep
from sweepgrad.report import spreadsheet, write_files
from sweepgrad.spec.cell import Cell


@pytest.fixture
def code(tmp_path, monkeypatch):
    """The user's folder, which is the working directory."""
    (folder := tmp_path / "my code").mkdir()
    (folder / "t.py").write_text("import helper\ndef task(): ...")
    (folder / "README").write_text("a")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    return folder


def submitted(folder, **settings):
    store, entry = Store(folder), Entry(Cell(**{"task": "t.py"} | settings), "hash", None, None, "")
    store.save_plan(plan := Plan("name", "nonce", "", ["c"], [], {"c": entry}, {}))
    provenance.note(store, plan)
    return store


def started(store):
    round = Round(store.jobs / "job" / "round-1")
    provenance.begin(store, round, ["c"], store.plan().entries["c"])
    return provenance.of_round(round)


def state(folder="out", **settings):
    found = started(submitted(folder, **settings))
    return found["git_commit"], found["git_dirty"], found.get("git_changed")


def test_dirty_means_that_the_commit_is_not_the_code(code):
    assert state() == (None, None, None)
    git(code, "init", "--quiet")
    assert state() == (None, True, "t.py")
    head = commit_all(code)  # with the sweep's folder in it, whose files go on changing
    (code / "notes.txt").write_text("not tracked, and no code")
    assert state(steps=7) == (head, False, None)
    (code / "helper.py").write_text("")
    (code / ".git/info/exclude").write_text("helper.py")
    (code / "README").write_text("b")
    assert state() == (head, True, "README, helper.py")


def test_the_repository_is_that_of_the_code_and_for_a_built_in_task_the_working_directorys(code, tmp_path, monkeypatch):
    other = shutil.copytree(code, tmp_path / "other")
    (other / "conf.yaml").write_text("a: 1")
    here, there = commit_all(code), commit_all(other)
    monkeypatch.setenv("GIT_DIR", str(code / ".git"))  # as in a hook
    assert state(task=str(other / "t.py")) == (there, False, None)
    assert state(task="digits") == (here, False, None)
    (code / "new.yaml").write_text("a: 2")
    assert state(task=None, script="t.py --config=new.yaml") == (here, True, "new.yaml")


def test_a_pickled_function_has_the_state_of_the_program_that_sent_it(code, monkeypatch):
    head = commit_all(code)
    (saved := code / "out/saved_tasks/f.py").parent.mkdir(parents=True)
    saved.write_text("def task(): ...")
    monkeypatch.setattr(sys.modules["__main__"], "__file__", str(code / "t.py"), raising=False)
    assert state(task=f"{saved}:task") == (head, False, None)
    monkeypatch.delattr(sys.modules["__main__"], "__file__")  # a notebook
    assert state(task=f"{saved}:task") == (head, None, None)


def test_a_job_says_what_it_found_when_it_started_and_with_no_git_what_the_driver_saw(code, monkeypatch):
    first, store = commit_all(code), submitted("out")
    second = commit_all(code)
    for name, value in {"JOB": "12", "ARRAY_JOB": "10", "ARRAY_TASK": "2"}.items():
        monkeypatch.setenv(f"SLURM_{name}_ID", value)
    found = started(store)
    assert (found["git_commit"], found["git_branch"], found["slurm_job"]) == (second, "main", "10_2")
    assert provenance.of_running(store, "c") == found
    monkeypatch.setenv("PATH", "")
    assert started(store)["git_commit"] == first
    assert state("elsewhere") == (None, None, None)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://token@host/a.git", "https://host/a.git"),
        ("https://me:p@s/s#1@host:8/a.git", "https://host:8/a.git"),
        ("https://host/a.git?private_token=1", "https://host/a.git"),
        ("git@host:a/b.git", "host:a/b.git"),
    ],
)
def test_a_remote_is_shown_without_credentials(url, shown):
    assert without_credentials(url) == shown


def test_kept_cells_keep_their_provenance_and_the_sweeps_says_so(code, tmp_path):
    store = Store(shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "old"))
    commit_all(code)
    plan = store.plan()
    built_in = {cell: replace(entry, settings=Cell()) for cell, entry in plan.entries.items()}
    provenance.note(store, replace(plan, entries=built_in))  # A later driver keeps all the cells.
    assert load(store.path).provenance == {}
    ran = [cell.id for cell in load(store.path).cells if cell.examples_seen]
    for cell, commit, day in zip(ran, "ba", "21", strict=True):
        found = {"git_commit": commit * 40, "git_dirty": commit == "a", "host": f"node{day}", "started_at": day}
        write_json(file := store.cell(cell).record_file, read_json(file) | {"provenance": found | {"torch": "2"}})
    assert write_files(Reader(store)).provenance == {
        "git_commit": "b" * 40,
        "git_dirty": False,
        "also_ran": "1 cell at aaaaaaaaaa with uncommitted changes, 1 cell at a commit that was not recorded",
        "host": "node1, node2",
        "started_at": "1",
        "torch": "2",
    }


def test_in_the_csv_text_stays_text_and_numbers_stay_numbers():
    formulas, texts = ["=1+1", "-2", "+A1", "@SUM(A1)", " =1", "\t1"], ['a "b", c;=d', "one\r\ntwo", "007", "größe"]
    text = spreadsheet.render([{"=name": value, "change": -1.5e-7} for value in formulas + texts])
    head, *rows = csv.reader(io.StringIO(text.removeprefix("\ufeff"), newline=""), quoting=csv.QUOTE_NONNUMERIC)
    assert text[0] == "\ufeff" and head == ["'=name", "change"]
    assert rows == [[value, -1.5e-7] for value in [f"'{formula}" for formula in formulas] + texts]
    assert spreadsheet.render([{"id": "a", "n": None}, {"id": "b", "n": 2}]) == '"id","n"\r\n"a",""\r\n"b",2\r\n'


def test_a_results_csv_of_the_users_is_never_overwritten(tmp_path):
    theirs = '"id","label","score"\n1,"cat",0.5\n'
    (tmp_path / "results.csv").write_text(theirs)
    with pytest.raises(BadInput, match=r"results\.csv that is not a sweep's"):
        Store(tmp_path).check_usable()
    store = Store(shutil.copytree(ROOT / "tests/fixtures/format-2", tmp_path, dirs_exist_ok=True))
    write_files(Reader(store))  # as at the end of a sweep that was already running
    assert store.csv_file.read_text() == theirs
    assert written_by_a_sweep(str(tmp_path), ["sweep.json", "results.csv", "t.py"]) == ["sweep.json", "results.csv"]
