"""The words of --resume-with, and the copy of a run's files that another run starts from."""

import os

import pytest

from sweepgrad.cli import audit
from sweepgrad.errors import BadInput
from sweepgrad.sandbox.files.written import WrittenFiles
from sweepgrad.spec.cell import Cell
from sweepgrad.spec.resuming import ResumeWords


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--resume 'out/last.pt", "cannot be split"),
        ("--resume $(ls out)", "only a shell"),
        ("--resume $CHECKPOINT", "only a shell"),
        ("--resume > log", "only a shell"),
        ("python train.py --resume", "whole command"),
        ("A=1 torchrun train.py", "whole command"),
        ("train.py --resume", "whole command"),
    ],
)
def test_bad_words_are_refused_with_the_cell(words, message):
    with pytest.raises(BadInput, match=message):
        Cell.read({"script": "train.py", "resume_with": words})


def test_variables_arguments_and_paths_are_told_apart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = ResumeWords.read("FROM=a/b resume=last.pt --rate 0.5 --url s3://x/y --name 'a; b'")
    assert (words.variables, words.arguments[0], words.arguments[-1]) == ({"FROM": "a/b"}, "resume=last.pt", "a; b")
    assert words.paths(".") == [str(tmp_path.resolve() / name) for name in ("a/b", "last.pt")]


def test_a_lone_flag_may_be_the_words_but_the_scripts_own_stay_its_own():
    assert any("resume_with=" in line and "--go" in line for line in audit.overrides(["--resume-with", "--go", "t.py"]))
    assert "t.py --resume-with --go" in audit.overrides(["t.py", "--resume-with", "--go"])[0]


def written_in(folder, name):
    (folder / name).mkdir()
    return WrittenFiles({str(folder / "user"): str(folder / name)}, folder / f"{name}-deleted", [])


def test_a_log_that_grows_is_told_from_a_file_that_is_written_anew(tmp_path):
    files = written_in(tmp_path, "run")
    for name in ("log", "model"):
        (tmp_path / "run" / name).write_text("first")
    assert [change.appended for change in files.changes()] == [False, False] and not files.changes()
    (tmp_path / "run" / "log").write_text("first, second")
    (tmp_path / "run" / "model").write_text("a second one")
    assert {os.path.basename(change.path): change.appended for change in files.changes()} == {
        "log": True,
        "model": False,
    }


def test_another_run_gets_the_files_with_their_times_links_and_deletions(tmp_path):
    first, second = written_in(tmp_path, "first"), written_in(tmp_path, "second")
    (tmp_path / "user").mkdir()
    (tmp_path / "first" / "out").mkdir()
    (tmp_path / "first" / "last").symlink_to("out/5.pt")
    for path in ("user/data", "first/data", "first/out/5.pt"):  # The data was opened for writing, and only read.
        (tmp_path / path).write_text("same")
        os.utime(tmp_path / path, (7, 7))
    first.hide(str(tmp_path / "user" / "old"))
    first.put_aside(tmp_path / "kept", node=0)
    second.take_up(tmp_path / "kept", node=0)
    assert sorted(os.listdir(tmp_path / "second")) == ["last", "out"]
    assert (tmp_path / "second" / "last").is_symlink() and (tmp_path / "second" / "last").stat().st_mtime == 7
    assert os.listdir(tmp_path / "second-deleted") == os.listdir(tmp_path / "first-deleted")
