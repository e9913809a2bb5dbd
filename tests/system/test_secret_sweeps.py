"""Real sweeps with secrets of every kind: the ranks get them, and nothing that is made for people holds them."""

import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from urllib.parse import quote

import pytest
from driving import sweep, sweepgrad
from wandb_files import offline_runs
from wandb_sweeps import holding

TOKEN, WRONG, KEY, OF_URL, OF_JSON, OF_ENV, IN_CODE = (f"Zq7x{letter}2mK9vTb4LpR" for letter in "ABCDEFG")
ALL = (TOKEN, WRONG, KEY, OF_URL, OF_JSON, OF_ENV, IN_CODE)
ARGUMENTS = f"""--api-key={KEY} --db pg://me:{OF_URL}@db/x --json '{{"password": "{OF_JSON}"}}' --max_tokens 16 --x """


def digest(value):
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


SCRIPT = f"""
import hashlib, json, sys
import torch

if hashlib.sha256(json.dumps(sys.argv[3:]).encode()).hexdigest() != "{digest([*shlex.split(ARGUMENTS), OF_ENV, "--hf_token", TOKEN])}":
    print("arguments:", sys.argv)
    raise PermissionError(sys.argv[-1], dict(token="{IN_CODE}"))
torch.manual_seed(0)
model, data = torch.nn.Linear(4, 1), torch.randn(64, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in torch.utils.data.DataLoader(data, int(sys.argv[2])):
    model(batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""  # noqa: E501
TASK = f"""
import hashlib, json
import torch
from sweepgrad import Task

def task(hub, x):
    if hashlib.sha256(json.dumps([hub, x]).encode()).hexdigest() != "{digest([{"token": TOKEN}, OF_ENV])}":
        raise PermissionError(hub, x)
    loss = lambda model, batch: model(batch).square().mean()
    return Task(model=lambda: torch.nn.Linear(4, 1), train=list(torch.ones(64, 4)), loss=loss)
"""


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    """One sweep of a script, in which one cell has the wrong token."""
    home = tmp_path_factory.mktemp("secrets")
    (home / "train.py").write_text(SCRIPT)
    start = "train.py --batch {micro_batch} " + ARGUMENTS.replace('"', '\\"') + "${oc.env:THING} --hf_token"
    grid = (f'script="{start} {TOKEN}","{start} {WRONG}"', "steps=2", "effective_batch=16", "wandb.mode=offline")
    return sweep(home / "out", *grid, status=1, env={"THING": OF_ENV})


def assert_hidden(done):
    page = (done.folder / "report.html").read_text()
    embedded = [json.loads(data) for data in re.findall(r'type="application/json"[^>]*>(.*?)</script>', page)]
    texts = [path.read_text() for path in done.folder.glob("*.*") if path.name != "sweep.json"]
    everything = f"{done.done.stdout}{done.done.stderr}{embedded}{texts}{offline_runs(done.folder)}"
    assert embedded and len(texts) >= 3
    assert not any((done.folder / name).stat().st_mode & 0o077 for name in ("sweep.json", "cells", "jobs"))
    for secret in ALL:
        assert secret not in everything and quote(secret) not in everything
        assert holding(done.folder / "wandb", secret) == []


def test_a_script_gets_its_secrets_and_no_output_does(done):
    good, bad = done.cells
    assert (good["verdict"], bad["verdict"]) == ("equivalent", "failed")
    assert_hidden(done)
    assert "'--max_tokens', '16', '--x', '<hidden:THING>'" in bad["error"]["traceback"]
    assert good["label"].endswith("<hidden:HF_TOKEN>") and bad["label"].endswith("<hidden:HF_TOKEN_2>")
    assert {run.name for run in offline_runs(done.folder).values()} == {good["label"], bad["label"]}


def test_logs_show_what_a_script_printed_without_its_secrets(done):
    (failed,) = (cell for cell in done.cells if cell["error"])
    shown = sweepgrad("logs", done.folder, failed["id"][:6]).stdout
    assert "arguments: [" in shown and "PermissionError" in shown and not any(secret in shown for secret in ALL)
    refused = sweepgrad("logs", done.folder, "amp=fp64")
    assert refused.returncode == 2 and done.cells[0]["id"] in refused.stderr and TOKEN not in refused.stderr


def test_the_rerun_command_names_the_same_cell(done):
    variables = {"HF_TOKEN": TOKEN, "API_KEY": KEY, "PASSWORD": OF_URL, "JSON_PASSWORD": OF_JSON, "THING": OF_ENV}
    command = done.cells[0]["command"].replace("python", shlex.quote(sys.executable), 1)
    again = subprocess.check_output(
        f"{command} hydra.sweep.dir=out --dry-run", shell=True, cwd=done.folder.parent, env=os.environ | variables
    )
    assert f"{done.cells[0]['id']}  keep" in again.decode()


def test_a_task_gets_its_secrets_and_no_output_does(tmp_path):
    (tmp_path / "mine.py").write_text(TASK)
    grid = ("task=mine.py", f"+task_args.hub.token={TOKEN},{WRONG}", "+task_args.x=${oc.env:THING}", "steps=2")
    done = sweep(tmp_path / "out", *grid, status=1, env={"THING": OF_ENV})
    assert [cell["verdict"] for cell in done.cells] == ["equivalent", "failed"]
    assert_hidden(done)
    assert "task_args.hub.token=${oc.env:HUB_TOKEN},${oc.env:HUB_TOKEN_2}" in done.results["command"]


READS = """
import json, os, yaml
settings = yaml.safe_load(open("settings.yaml"))
found = [settings["api_key"], settings["db"]["db_password"], settings["notify"], open(".env").read().split("=")[1]]
found += [os.environ["MY_SERVICE_TOKEN"], os.environ["DISCORD_URL"], os.environ["LOGIN"]]
print("using", *found)
raise RuntimeError("refused: " + " ".join(found))
"""


@pytest.mark.parametrize("subject", ["script=mine.py", "task=mine.py"])
def test_what_a_run_found_by_itself_is_hidden_whatever_the_later_shell_and_files(tmp_path, subject):
    (tmp_path / "mine.py").write_text(f"{READS}\ndef task(): pass")
    settings = f"api_key: {KEY}\ndb:\n  db_password: swordfish\nnotify: https://example.com/in/{OF_URL}\n"
    (tmp_path / "settings.yaml").write_text(settings)
    (tmp_path / ".env").write_text(f"export HUB_TOKEN={OF_JSON}")
    env = {"MY_SERVICE_TOKEN": TOKEN, "DISCORD_URL": f"https://example.com/api/webhooks/12/{WRONG}", "LOGIN": OF_ENV}
    done = sweep(tmp_path / "out", subject, "wandb.mode=offline", status=1, env=env)
    for name in ("settings.yaml", ".env"):
        (tmp_path / name).unlink()
    later = [sweepgrad(name, done.folder).stdout for name in ("report", "status")]
    later.append(sweepgrad("logs", done.folder, done.cells[0]["id"]).stdout)
    assert "using <hidden:API_KEY> <hidden:DB_DB_PASSWORD> https://example.com/in/<hidden:NOTIFY>" in later[-1]
    assert "refused: <hidden:API_KEY>" in done.cells[0]["error"]["exception"]
    for secret in (*ALL, "swordfish"):
        assert secret not in f"{done.done.stdout}{later}" and holding(done.folder, secret) == []
