"""What is imported ahead of a script, and which imports are refused."""

import socket
import sys

import pytest

from sweepgrad.jobs.lane import Lane
from sweepgrad.sandbox.files import libraries
from sweepgrad.sandbox.preload import order, recording
from sweepgrad.sandbox.preload.order import Import, Order
from sweepgrad.spec.cell import Cell


@pytest.fixture(autouse=True)
def library(tmp_path, monkeypatch):
    """The file of a made-up `peft`."""
    (installed := tmp_path / "site-packages").mkdir()
    (installed / "peft.py").touch()
    (project := tmp_path / "project").mkdir()
    monkeypatch.chdir(project)
    monkeypatch.syspath_prepend(installed)
    monkeypatch.setattr(libraries, "FOLDERS", (*libraries.FOLDERS, f"{installed}/"))
    return installed / "peft.py"


def ordered(tmp_path, **files):
    for name, text in files.items():
        (tmp_path / "project" / f"{name}.py").write_text(text)
    return order.for_cells([Cell.read({"script": "train.py"})])


def test_only_imports_that_are_sure_to_run_are_ordered(tmp_path):
    train = "import os\nos.environ['A'] = '1'\nimport model\nos.environ['B'] = '2'\ndef f():\n    import pandas"
    found = ordered(tmp_path, train=train, model="from peft import create\nimport scipy as sp\nsp.optimize.minimize")
    assert found.imports == (Import("peft", ("create",)), Import("scipy"), Import("scipy", ("optimize",), on_use=True))
    assert found.variables["A"] == "1" and "B" not in found.variables


def test_a_module_of_the_users_is_no_library(tmp_path):
    assert ordered(tmp_path, train="import peft", peft="") is None


def refusal(library, code):
    def load(_):
        try:
            recording.load(Order((Import("peft"),), {}, stand_in=True))
        except recording.Refused as refused:
            return refused.why
        return "none"

    library.write_text(code)
    lane = Lane(load)
    try:
        assert lane.connection.poll(60)
        return lane.receive()
    finally:
        lane.close()


@pytest.mark.parametrize(
    ("code", "why"),
    [
        ("import torch\nX = torch.ones(2)", "none"),
        ("open('mine.txt', 'w')", "wrote a file"),
        ("try:\n    open('mine.txt', 'w')\nexcept:\n    pass", "wrote a file"),
        ("import os\nos.remove('mine.txt')", "called os.remove"),
        ("import subprocess\nsubprocess.run(['rm', 'mine.txt'])", "called subprocess.Popen"),
        ("import threading, time\nthreading.Thread(target=time.sleep, args=[60]).start()", "started a thread"),
        ("import random\nrandom.seed(1)", "set a seed"),
        ("import torch\ntorch.cuda.get_device_capability()", "called torch's get_device_capability"),
        ("import torch\nf = torch.compile(abs)", "called torch's compile"),
        ("import os\nos.getenv('LOCAL_RANK')", "read LOCAL_RANK"),
        ("1 / 0", "raised ZeroDivisionError"),
    ],
)
def test_an_import_is_refused_what_a_fork_cannot_inherit_or_only_a_run_may_do(tmp_path, library, code, why):
    (mine := tmp_path / "project" / "mine.txt").write_text("mine")
    assert refusal(library, code) == why and mine.read_text() == "mine"


def test_an_import_reaches_no_server(library):
    with socket.create_server(("127.0.0.1", 0)) as server:
        code = f"import socket\nsocket.socket().connect({server.getsockname()})"
        assert refusal(library, code) == "called socket.connect"
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_an_import_runs_no_code_of_the_users(tmp_path, library, monkeypatch):
    (plugin := tmp_path / "project" / "peft_plugin.py").write_text("print('ran')")
    monkeypatch.syspath_prepend(plugin.parent)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    assert refusal(library, "import peft_plugin") == f"imported {plugin}"
