"""Choosing the mode, and reading histories. No SDK and no server."""

import json
import math
import subprocess
import sys

import pytest

from sweepgrad import tracking
from sweepgrad.errors import BadInput
from sweepgrad.folder.history import History
from sweepgrad.report import terminal
from sweepgrad.spec.tracking import WandbKeys
from sweepgrad.tracking import content

KEY = "k" * 40


def resolve(**keys):
    return tracking.resolve(WandbKeys(**keys), terminal.warn)


def mode_for(mode, project="p"):
    return resolve(mode=mode, project=project)["mode"]


@pytest.mark.parametrize(
    ("asked", "variable", "key", "expected", "warnings"),
    [
        ("auto", "", "", "offline", 0),
        ("auto", "", KEY, "online", 0),
        ("auto", "OFFLINE", KEY, "offline", 0),
        ("auto", "dryrun", KEY, "offline", 0),
        ("auto", "disabled", KEY, "disabled", 0),
        ("auto", "online", "", "offline", 1),
        ("online", "", "", "offline", 1),
        ("online", "disabled", KEY, "online", 0),
        ("offline", "nonsense", KEY, "offline", 0),
    ],
)
def test_mode(monkeypatch, capsys, asked, variable, key, expected, warnings):
    monkeypatch.setenv("WANDB_MODE", variable)
    monkeypatch.setenv("WANDB_API_KEY", key)
    assert mode_for(asked) == expected
    assert capsys.readouterr().err.count("no W&B key") == warnings


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"machine wandb.invalid:8080 login user password {KEY}", "online"),
        (f"machine other.invalid login user password {KEY}", "offline"),
        (f"default login user password {KEY}", "offline"),
        ("not a netrc", "offline"),
    ],
)
def test_a_netrc_key_counts_only_for_the_server_that_wandb_login_chose(monkeypatch, tmp_path, text, expected):
    (tmp_path / "netrc").write_text(text)
    (tmp_path / "settings").write_text("[default]\nbase_url = http://wandb.invalid:8080\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("WANDB_CONFIG_DIR", str(tmp_path))
    monkeypatch.delenv("WANDB_BASE_URL")
    assert mode_for("auto") == expected


@pytest.mark.parametrize("project", ["team/project", "a:b", "50%", "x" * 129, " "])
def test_a_project_that_wandb_refuses_is_bad_input(project):
    with pytest.raises(BadInput, match=r"wandb\.project="):
        mode_for("offline", project=project)


def test_the_sdks_variables_fill_in_what_the_keys_leave_open(monkeypatch):
    for name, value in {"API_KEY": KEY, "DISABLED": "True", "PROJECT": "theirs", "ENTITY": "team"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    unset, given = {"mode": "auto", "project": None, "entity": None}, {"mode": "online", "project": "p", "entity": "e"}
    assert resolve(**unset) == {"mode": "disabled", "project": "theirs", "entity": "team"}
    assert resolve(**given) == given


def test_a_bad_wandb_mode_is_bad_input(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "ofline")
    with pytest.raises(BadInput, match="WANDB_MODE=ofline"):
        mode_for("auto")


def test_the_driver_imports_no_sdk():
    code = "import sys, sweepgrad.tracking; print(sorted({'wandb', 'torch'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_a_history_that_is_torn_cut_and_rewritten_gives_each_step_once(tmp_path):
    def lines(steps, padding=""):
        return "".join(json.dumps({"step": step, "padding": padding}) + "\n" for step in steps)

    path = tmp_path / "history.jsonl"
    tail, seen = History(path), []
    for text in (lines(range(3)) + '{"step": 3', lines(range(4)), lines(range(2)), lines(range(7), "longer")):
        path.write_text(text)
        seen.append([row["step"] for row in tail.rows()])
    assert seen == [[0, 1, 2], [3], [], [4, 5, 6]]


def test_null_is_nan_for_a_task_and_absent_for_a_script():
    row = {"step": 1, "loss": None, "clipped": True, "rank_grad_norms": [2.0, 3.0]}
    assert math.isnan(content.point(row, script=False)["loss"])
    assert content.point(row, script=True) == {
        "step": 1,
        "clipped": 1,
        "rank_grad_norm/0": 2.0,
        "rank_grad_norm/1": 3.0,
        "rank_grad_norm/min": 2.0,
        "rank_grad_norm/max": 3.0,
    }
