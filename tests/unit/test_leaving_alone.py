"""A sweep's folder beside the user's own files, and the end of what a rank has started."""

import os
import shutil
import subprocess
import sys
import uuid

import psutil
import pytest
from driving import ROOT, marked_processes, wait_for

from sweepgrad.analysis.reader import Reader
from sweepgrad.errors import BadInput
from sweepgrad.folder.store import Store
from sweepgrad.report import write_files

STARTS_CHILDREN = """
import subprocess, sys, time
from pathlib import Path
from sweepgrad.folder.round import Round
from sweepgrad.jobs.forked import Forked

def main(rank):
    subprocess.run("sleep 600 &", shell=True, start_new_session=True)
    subprocess.Popen("setsid sleep 600 & sleep 600", shell=True, start_new_session=True)
    time.sleep(600)

print(subprocess.Popen(["sleep", "601"]).pid, flush=True)
ranks = Forked(Round(Path()), range(2), main)
sys.stdin.read()
ranks.stop()
"""


@pytest.mark.parametrize("name", ["results.json", "results.csv", "summary.md", "report.html"])
def test_a_report_that_something_else_has_replaced_is_not_overwritten(tmp_path, name):
    store = Store(shutil.copytree(ROOT / "tests/fixtures/format-2", tmp_path / "sweep"))
    write_files(Reader(store))
    store.check_usable()
    (store.path / name).write_text("")  # as after a full disk
    store.check_usable()
    (store.path / name).write_text('{"accuracy": 1, "checked with": "sweepgrad"}')
    with pytest.raises(BadInput, match=f"{name} is not the sweep's"):
        store.check_usable()


def test_a_folder_of_the_users_called_cells_is_not_written_into(tmp_path):
    (tmp_path / "cells" / "healthy").mkdir(parents=True)
    with pytest.raises(BadInput, match="a folder called cells"):
        Store(tmp_path).check_usable()


@pytest.mark.parametrize("killed", [False, True])
def test_what_ranks_start_in_new_sessions_ends_with_them_and_nothing_else_does(tmp_path, killed):
    mark = uuid.uuid4().hex
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": os.environ | {"SWEEPGRAD_TEST_MARK": mark}}
    with subprocess.Popen([sys.executable, "-c", STARTS_CHILDREN], cwd=tmp_path, **options) as parent:
        bystander = psutil.Process(int(parent.stdout.readline()))
        wait_for(lambda: [process.name() for process in marked_processes(mark)].count("sleep") == 7, 30)
        if killed:
            parent.kill()
    try:
        wait_for(lambda: marked_processes(mark) == [bystander], 10)
    finally:
        for process in marked_processes(mark):
            process.kill()
