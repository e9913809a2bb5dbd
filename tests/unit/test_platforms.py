"""File systems and operating systems that this one is not."""

import subprocess
import sys

import pytest

from sweepgrad.folder.store import Store


def test_a_file_system_with_no_locks_does_without(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(524, "Unknown error 524")  # Cray's DVS

    monkeypatch.setattr("fcntl.flock", flock)
    with Store(tmp_path).lock("report") as taken:
        assert taken


def test_the_driver_never_writes_over_a_record(tmp_path):
    folder = Store(tmp_path).cell("a")
    assert folder.fail_unless_finished({"error": "first"}) and not folder.fail_unless_finished({"error": "second"})
    assert folder.record()["error"] == "first"


@pytest.mark.parametrize("arguments", [["task=digits"], ["doctor"]])
def test_macos_gets_one_clear_refusal(run, tmp_path, monkeypatch, arguments):
    assert run("--dry-run")[0] == 0
    monkeypatch.setattr(sys, "platform", "darwin")
    status, _, error = run(*arguments)
    assert status == 2 and "Linux only" in error and error.count("\n") == 1 and not list(tmp_path.iterdir())


@pytest.mark.parametrize("call", ["sys.exit(main())", "sweepgrad.run()"])
def test_windows_is_refused_before_a_module_that_it_lacks_is_imported(call):
    code = f"import sys, sweepgrad; from sweepgrad.cli import main; sys.platform = 'win32'; {call}"
    code = f"import sys; sys.modules['fcntl'] = sys.modules['resource'] = None; {code}"
    done = subprocess.run([sys.executable, "-c", code, "status", "."], capture_output=True, text=True, check=False)
    assert done.returncode and "Use WSL 2" in done.stderr.splitlines()[-1]
