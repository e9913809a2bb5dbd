"""A script's runs leave the user's files and services alone, and its verdict follows what it read."""

import signal
import subprocess
import uuid

import pytest
from driving import SUPPORT, Sweep, causes, command, marked_processes, sweep, sweepgrad, wait_for
from file_operations import contents
from service import Service, serving

MINE = ("best.pt", "model.safetensors", "array.npy", "log.txt", "older/best.pt", "sharded/.metadata", "../beside.pt")
MINE += ("train.log", "wandb/debug.log", "wandb/latest-run")

LOOP = """
import argparse, torch
parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int)
parser.add_argument("--accum-steps", type=int)
options = parser.parse_args()
torch.manual_seed(0)
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for number, rows in enumerate(torch.utils.data.DataLoader(torch.randn(512, 4), options.batch_size), 1):
    (model(rows).square().mean() / options.accum_steps**divisor).backward()
    if number % options.accum_steps == 0:
        optimizer.step()
        optimizer.zero_grad()
"""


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
    assert new == {"output.txt"}

    folder = audited.path(cell)
    assert "before the shell\nfrom the shell\n" in (folder / "rank0.log").read_text()
    for name in ("log.txt", "new/worker0", "new/worker1", "new/spawned"):
        assert (folder / "files" / name).read_text() == "mine, and more"
    assert {path.name for path in folder.iterdir() if path.is_dir()} == {"files", "files-elsewhere", "files-deleted"}
    assert (home / ".cache/torch/hub/runs").read_text() == "x" and not (work / "cells/spares").exists()
    assert not (home / ".cache/project").exists() and not list(temporary.rglob("left behind"))


def loop(*lines):
    """A correct script, which runs these lines first. They may set `divisor`."""
    return "\n".join(["divisor = 1", *lines, LOOP])


def audit(work, *options, status=0, env=None):
    arguments = ["--dir", "../sweep", "--strict", "--steps=4", "--device=cpu", "--set=wandb.mode=disabled", *options]
    done = sweepgrad("audit", *arguments, "python", "train.py", "--batch-size=4", "--accum-steps=2", cwd=work, env=env)
    assert done.returncode == status, done.stdout + done.stderr
    return Sweep(work.parent / "sweep", done)


def test_a_verdict_is_kept_only_while_the_files_and_variables_that_the_script_read_are_the_same(work):
    reading = 'divisor = json.load(open("settings.json"))["divisor"] or int(os.getenv("DIVISOR"))'
    (work / "train.py").write_text(loop("import json, os", reading))
    (work / "settings.json").write_text('{"divisor": 1}')
    audit(work, env={"DIVISOR": "0"})
    (work / "other.py").touch()
    assert "0 to run" in audit(work, env={"DIVISOR": "0", "UNRELATED": "1"}).done.stdout
    (work / "settings.json").write_text('{"divisor": 0}')
    assert causes(audit(work, status=3, env={"DIVISOR": "0"}).cells[0]) == ["gradient_scale"]
    audit(work, env={"DIVISOR": "1"})


def test_a_new_file_or_variable_counts_if_the_script_goes_through_them(work):
    (work / "train.py").write_text(loop("import glob, os", 'glob.glob("*.yaml"), [name for name in os.environ]'))
    keys = [work.parent / "sweep", "script=train.py --batch-size 4 --accum-steps 1", "steps=2"]
    sweep(*keys, cwd=work)

    def would_run(**env):
        return "1 of 1 cells would run" in sweep(*keys, "--dry-run", cwd=work, env=env).done.stdout

    assert not would_run() and would_run(TRAIN_BUG="1")
    (work / "override.yaml").touch()
    assert would_run()


def test_a_rank_that_has_started_a_helper_is_still_blamed_for_its_own_error(work):
    lines = ["import subprocess, sys, torch.distributed as dist", 'dist.init_process_group("gloo")']
    lines += ['if dist.get_rank() == 0: subprocess.run([sys.executable, "-V"]); open("missing.json")', "dist.barrier()"]
    (work / "train.py").write_text("\n".join(lines))
    (cell,) = sweep(work.parent / "sweep", "script=train.py", "world_size=2", cwd=work, status=1).cells
    assert cell["error"]["rank"] == 0 and "missing.json" in cell["error"]["exception"]


def test_a_settings_file_that_changes_between_two_runs_gives_no_verdict(work):
    (work / "settings.json").write_text("1")
    with serving(Service()) as editor:
        editor.verify_request = lambda *_: (work / "settings.json").write_text(uuid.uuid4().hex)
        lines = ["import urllib.request", 'open("settings.json")', f'urllib.request.urlopen("{editor.url}/data")']
        (work / "train.py").write_text(loop(*lines))
        script = "script=train.py --batch-size {micro_batch} --accum-steps {accum_steps}"
        (cell,) = sweep(work.parent / "sweep", script, "accum_steps=2", "steps=4", cwd=work).cells
    assert cell["verdict"] == "inconclusive" and "settings.json changed between two runs" in cell["reason"]


def test_an_interrupted_audit_says_how_to_go_on(work):
    (work / "train.py").write_text("import time; print('begun', flush=True); time.sleep(600)")
    arguments = command("audit", "--set=wandb.mode=disabled", "--set=infer=none", "train.py")
    with subprocess.Popen(arguments, cwd=work, stdout=subprocess.PIPE, text=True) as driver:
        wait_for(lambda: any("begun" in log.read_text() for log in work.glob("sweeps/*/cells/*/rank0.log")))
        driver.send_signal(signal.SIGINT)
        said = driver.stdout.read()
    (folder,) = work.glob("sweeps/*")
    for text in (said, sweepgrad("status", folder).stdout):
        assert f"`sweepgrad audit --dir {folder}`" in text and "hydra.sweep.dir" not in text


def test_where_a_script_cannot_be_traced_it_is_started_only_if_the_user_gives_up_all_protection(work):
    (work / "train.py").write_text(loop("open('log.txt', 'a').write('!')"))
    env = {"PYTHONPATH": str(SUPPORT / "no_ptrace")}
    refused = audit(work, "--set=files=in_place", status=2, env=env).done.stderr
    assert "--set files=in_place --set network=open" in refused and (work / "log.txt").read_text() == "mine"
    audit(work, "--set=files=in_place", "--set=network=open", env=env)
    assert (work / "log.txt").read_text().startswith("mine!!")


def test_a_trainer_that_pushes_to_the_hub_is_judged_and_downloads_once(work, tmp_path):
    with serving(Service()) as hub:
        headers = {"X-Repo-Commit": "c" * 40, "ETag": "e" * 40}
        config = b'{"model_type": "gpt2", "vocab_size": 50, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 1}'
        hub.pages["/org/tiny/resolve/main/config.json"] = (200, headers, config)
        hub.pages[f"/org/tiny/resolve/{'c' * 40}/config.json"] = (200, headers, config)
        env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf"), "HF_TOKEN": "hf_" + "aB3" * 10}
        script = f"script={SUPPORT / 'scripts' / 'pushes.py'} {{micro_batch}} {{accum_steps}}"
        keys = ["accum_steps=2", "effective_batch=8"]
        env["MLFLOW_TRACKING_URI"] = hub.url
        (cell,) = sweep(tmp_path / "sweep", script, *keys, cwd=work, env=env).cells
        assert "0 to run" in sweep(tmp_path / "sweep", script, *keys, cwd=work, env=env).done.stdout
    assert cell["verdict"] == "equivalent", cell["error"] or cell["reason"]
    assert (
        not hub.writes
        and [path for method, path, _ in hub.requests if method == "GET"].count("/org/tiny/resolve/main/config.json")
        == 1
    )
    assert (tmp_path / "hf/hub/models--org--tiny/snapshots" / ("c" * 40) / "config.json").read_bytes() == config
    (note,) = [remark["text"] for remark in cell["remarks"] if remark["id"] == "held_back"]
    assert "POST /api/repos/create" in note and "mlflow" in note


def test_a_script_that_needs_an_answer_is_told_how_to_allow_it(work):
    with serving(Service()) as judge:
        judge.pages["/score"] = (200, {}, b'{"divisor": 1}')
        asking = f'divisor = requests.post("{judge.url}/score").json()["divisor"]'
        (work / "train.py").write_text(loop("import requests", asking))
        allow = f"network_allow=localhost:{judge.server_port}"
        assert allow in audit(work, status=1).cells[0]["error"]["exception"] and not judge.writes
        audit(work, "--set", allow)


def test_an_older_releases_script_cell_is_kept_until_a_settings_file_is_edited(work):
    (work / "train.py").write_text(loop())
    keys = [work.parent / "sweep", "script=train.py --batch-size 4 --accum-steps 1", "steps=2"]
    done = sweep(*keys, cwd=work)
    record = done.path(done.cells[0]) / "record.json"
    record.write_text(record.read_text().replace('"traced": true, ', ""))
    assert "0 of 1 cells would run" in sweep(*keys, "--dry-run", cwd=work).done.stdout
    (work / "older" / "settings.yaml").touch()
    assert "1 of 1 cells would run" in sweep(*keys, "--dry-run", cwd=work).done.stdout
