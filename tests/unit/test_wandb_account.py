"""Choosing the mode, and reading histories. No SDK and no server."""

import json
import math
import os
import subprocess
import sys

import pytest

from sweepgrad import tracking
from sweepgrad.errors import BadInput
from sweepgrad.folder import provenance
from sweepgrad.folder.history import History
from sweepgrad.folder.plan import Plan
from sweepgrad.folder.round import Heartbeat, Round
from sweepgrad.folder.store import Store
from sweepgrad.jobs.usage import Usage
from sweepgrad.report import terminal
from sweepgrad.results import CellResult
from sweepgrad.spec.keys import read_keys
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


@pytest.mark.parametrize(
    ("typed", "tags"),
    [
        ("a, b ,a,", ["a", "b"]),
        ("""[007, "x, y", 'it\\'s', 1e-3]""", ["007", "x, y", "it's", "1e-3"]),
        (["a,b", 3], ["a,b", "3"]),
        ("x" * 64, ["x" * 64]),
        ("[]", []),
        ("None", []),
    ],
)
def test_tags_as_people_type_them(typed, tags):
    assert read_keys(WandbKeys, {"tags": typed}).tags == tags


@pytest.mark.parametrize(("key", "value"), [("tags", "a," + "x" * 65), ("group", "x" * 129), ("notes", "caf\udce9")])
def test_a_label_that_wandb_would_refuse_is_bad_input(key, value):
    with pytest.raises(BadInput, match=rf"wandb\.{key}=.* W&B takes"):
        read_keys(WandbKeys, {key: value}, "wandb.")


def test_labels_come_from_the_sdks_variables_and_are_checked_there_too(monkeypatch):
    for name, value in {"TAGS": "a,b", "NOTES": "why", "RUN_GROUP": "theirs"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    assert resolve(group="mine").items() >= {"tags": ["a", "b"], "notes": "why", "group": "mine"}.items()
    monkeypatch.setenv("WANDB_TAGS", "x" * 65)
    with pytest.raises(BadInput, match="WANDB_TAGS=x"):
        resolve()


def test_each_rank_is_sampled_with_its_own_gpu_in_the_update_that_it_was_in(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU-aa, 10, 1, [N/A], 40'\necho 'GPU-bb, 90, 3, 250.5, 70'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    store, round = Store(tmp_path), Round(tmp_path)
    store.cell("c").path.mkdir(parents=True)
    for rank, gpu in enumerate(["bb", "aa"]):
        provenance.note_rank(round, rank, {}, ["H100", "H100"], gpu)
        Heartbeat(round, rank).announce(cell="c", step=2 + rank, steps=9)
    Usage(store, round, {0: os.getpid(), 1: os.getpid()}).sample()
    system = content.SystemMetrics(store.cell("c"), 2, 0)
    system.read()
    before, first, second, after = map(system.until, (2, 3, 4, 5))
    assert before == after == {}
    assert (first["machine/gpu_watts/0"], first["machine/gpu_memory_bytes/0"]) == (250.5, 3 * 2**20)
    assert (second["machine/gpu_percent/1"], second["machine/gpu_percent/mean"]) == (10, 50)
    assert "machine/gpu_watts/1" not in second and provenance.of_round(round)["gpus"] == "2 x H100"


def test_a_config_group_is_in_a_runs_config_even_if_it_is_named_like_a_key():
    groups = {"c": {"model@task_args.model": "small", "optimizer": "lion"}}
    plan = Plan("name", "nonce", "", ["c"], [*groups["c"]], {}, {}, groups=groups)
    config = content.config(plan, CellResult.from_json({"id": "c", "config": {"optimizer": "auto"}}), {})
    assert config.items() >= {"model@task_args/model": "small", "group/optimizer": "lion", "optimizer": "auto"}.items()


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
