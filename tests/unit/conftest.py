import sys

import pytest

from sweepgrad import cli


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """The command, in this process: for arguments that do not get as far as a job."""

    def run(*arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["sweepgrad", *arguments])
        monkeypatch.setattr("signal.signal", lambda *_: None)
        status = cli.main()
        return status, *capsys.readouterr()

    return run
