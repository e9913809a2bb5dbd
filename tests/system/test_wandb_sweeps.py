"""Whole sweeps from the command line, with the real SDK: offline, and online against a loopback server."""

import csv
import dataclasses
import re
import socket
import statistics

import pytest
from driving import marked_processes, sweepgrad
from wandb_files import offline_runs
from wandb_server import ENTITY, KEY, Server
from wandb_sweeps import STEPS, TASK, commit_all, git, holding, small_sweep

from sweepgrad import tracking
from sweepgrad.folder.store import Store

COLUMNS = ("step", "examples_seen", "loss", "effective_batch", "grad_norm", "eval/loss", "eval/miss")
COLUMNS += ("samples_per_second", "loss/fit", "eval/loss/fit")
TOKEN = "Zq7xT2mK9vTb4LpR"
LABELS = ("wandb.group=Team 7: l'été", 'wandb.tags=[lora,"a, b",007]', "wandb.notes=Why, oh why? ${oc.env:MY_TOKEN}")
SEARCH = ("seed=0,1", "best_by=min:miss", "baseline=accum_steps=2,loss_norm=undivided", "optimizer=sgd", "clip=none")


def assert_runs_match(runs, done, group="it_s_a_sweep-"):
    results = done.cells + done.results["references"]
    assert set(runs) == {result["id"] for result in results}
    (shared,) = {run.group for run in runs.values()}
    assert shared.startswith(group)
    for result in results:
        run = runs[result["id"]]
        assert run.name == result["label"]
        assert run.config["is_reference"] == (result not in done.cells)
        assert {key: run.config.get(key) or None for key in result["config"]} == {
            key: value or None for key, value in result["config"].items()
        }
        for name in ("verdict", "grad_error", "tolerance", "samples_per_second", "peak_memory_bytes"):
            assert run.summary.get(name) == result[name]
        assert run.summary.get("cause") == next((cause["id"] for cause in result["causes"]), None)
        assert run.config.get("provenance", {}).get("started_at") == (result["provenance"] or {}).get("started_at")
        assert run.exit_code == (result["verdict"] == "failed")
        history = [] if result["verdict"] == "skipped" else done.history(result)
        assert [[row.get(name) for name in COLUMNS] for row in run.history] == [
            [row.get(name) for name in COLUMNS] for row in history
        ]


@pytest.fixture(scope="module")
def offline(tmp_path_factory):
    """A search in a repository, with no account, and with the leavings of someone else's run in the environment."""
    home = tmp_path_factory.mktemp("offline")
    (home / "line.py").write_text(TASK)
    commit_all(home)
    git(home, "remote", "add", "origin", f"https://me:{TOKEN[::-1]}@example.invalid/line.git")
    foreign = {"WANDB_RUN_ID": "theirs", "WANDB_SWEEP_ID": "theirs", "WANDB_SERVICE": "gone", "WANDB_NAME": "theirs"}
    env = foreign | {"SWEEPGRAD_TEST_MARK": "wandb-offline", "MY_TOKEN": TOKEN, "WANDB_TAGS": "x" * 99}
    sampled = ("wandb.system_metrics=true", "+task_args.sampled=true")
    return small_sweep(home, "wandb.mode=auto", *LABELS, *SEARCH, *sampled, env=env)


def assert_holds_the_search(runs, done):
    assert_runs_match(runs, done, group="Team 7: l'été")
    head = git(done.folder, "rev-parse", "HEAD")
    for run in runs.values():
        assert (run.tags, run.notes) == (["lora", "a, b", "007"], "Why, oh why? <hidden:MY_TOKEN>")
        ran = run.summary["verdict"] != "skipped"
        host = run.config.get("provenance", {}).get("host", "")
        assert (run.commit, host) == ((head, socket.gethostname()) if ran else ("", ""))
        assert run.host in (host, "")  # Online, the SDK sends none.
    misses = {
        norm: [done.cell(accum_steps=2, loss_norm=norm, seed=seed)["metrics"]["miss"] for seed in (0, 1)]
        for norm in ("count", "undivided")
    }
    for cell in done.where(accum_steps=2):
        run, norm, seed = runs[cell["id"]], cell["config"]["loss_norm"], cell["config"]["seed"]
        assert run.config["setting"] == f"accum_steps=2 loss_norm={norm}"
        spread = [run.summary[f"seeds/{name}"] for name in ("count", "mean/miss", "std/miss")]
        assert spread == pytest.approx([2, statistics.fmean(misses[norm]), statistics.stdev(misses[norm])])
        assert bool(run.summary.get("best")) == (sum(misses[norm]) == min(map(sum, misses.values())))
        assert run.summary["vs_baseline/miss"] == pytest.approx(misses[norm][seed] - misses["undivided"][seed])
        assert "vs_reference/miss" not in run.summary
    resident = [row.get("machine/resident_bytes/0", 0) for run in runs.values() for row in run.history]
    assert max(resident) > 100 * 2**20  # a process with torch in it


@pytest.fixture(scope="module")
def online(tmp_path_factory):
    with Server() as server:
        yield small_sweep(tmp_path_factory.mktemp("online"), "wandb.mode=auto", env=server.env), server


def assert_view_shows_the_search(spec, runs):
    (run_set,), one = spec["section"]["runSets"], next(iter(runs.values()))
    (condition,) = run_set["filters"]["filters"]
    assert (condition["key"]["section"], condition["value"]) == ("config", one.config["sweep"])
    panels = [panel["config"] for part in spec["section"]["panelBankConfig"]["sections"] for panel in part["panels"]]
    over_seeds = [panel for panel in panels if panel.get("groupBy") == "setting.value"]
    assert {(panel["groupAgg"], panel["groupArea"]) for panel in over_seeds} == {("mean", "stddev")}
    assert {"eval/miss", "loss", "samples_per_second"} <= {panel["metrics"][0] for panel in over_seeds}
    assert ["machine/cpu_percent/mean"] in [panel.get("metrics") for panel in panels]
    golden = {run for run, colour in spec["section"]["customRunColors"].items() if colour != "#000000"}
    assert golden == {run.id for run in runs.values() if run.summary.get("best")} != set()


def test_offline_files_hold_each_cells_config_history_and_verdict(offline):
    runs = offline_runs(offline.folder)
    assert_holds_the_search(runs, offline)
    verdicts = sorted(run.summary["verdict"] for run in runs.values())
    assert verdicts == [*["differs"] * 2, *["equivalent"] * 4, *["skipped"] * 4]
    assert runs[offline.cell(accum_steps=2, loss_norm="undivided", seed=0)["id"]].steps == STEPS
    assert "10 runs offline" in offline.done.stdout
    assert "python -m sweepgrad sync '" in offline.done.stdout
    assert marked_processes("wandb-offline") == []


def test_results_say_where_they_came_from_and_the_public_summary_does_not(offline):
    found, head = offline.results["provenance"], git(offline.folder, "rev-parse", "HEAD")
    assert (found["git_commit"], found["git_dirty"], found["host"]) == (head, False, socket.gethostname())
    assert found["git_remote"] == "https://example.invalid/line.git" and found["torch"].startswith("2.")
    with open(offline.folder / "results.csv", newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [(row["id"], row["verdict"]) for row in rows] == [(cell["id"], cell["verdict"]) for cell in offline.cells]
    assert (rows[0]["git_commit"], float(rows[0]["eval/miss"])) == (head, offline.cells[0]["metrics"]["miss"])
    assert "example.invalid" not in (offline.folder / "summary.md").read_text()
    assert holding(offline.folder, TOKEN[::-1]) == holding(offline.folder / "wandb", TOKEN) == []


def test_sync_publishes_an_offline_sweep_and_a_second_sync_adds_nothing(offline, monkeypatch):
    with Server() as server:
        first = sweepgrad("sync", offline.folder, "--project", "other", env=server.env)
        assert first.returncode == 0, first.stdout + first.stderr
        assert f"{server.url}/{ENTITY}/other?nw=" in first.stdout
        (view,), before = server.views, len(server.operations)
        assert sweepgrad("sync", offline.folder, "--project", "other", env=server.env).returncode == 0
        assert "UpsertView2" in server.operations[before:]
        assert "UpsertBucket" not in server.operations[before:]
        assert (list(server.views), server.projects) == ([view], {"other"})
        assert_holds_the_search(server.runs, offline)
        assert_view_shows_the_search(server.views[view]["spec"], server.runs)

        store, best = Store(offline.folder), {cell for cell, run in server.runs.items() if run.summary.get("best")}
        store.save_plan(dataclasses.replace(plan := store.plan(), best_by="max:miss", baseline=None))
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        assert tracking.sync(store, "other", None, print) == 0
        marked = {cell for cell, run in server.runs.items() if run.summary.get("best")}
        assert marked == {cell["id"] for cell in offline.where(accum_steps=2)} - best
        assert all(server.runs[cell].summary.get("vs_baseline/miss") is None for cell in best)
        assert all(server.runs[cell].summary["vs_reference/miss"] is not None for cell in best)
        store.save_plan(plan)
    assert holding(offline.folder, KEY) == []
    assert "runs offline" not in sweepgrad("status", offline.folder).stdout


def test_sync_without_a_key_says_how_to_log_in(offline):
    done = sweepgrad("sync", offline.folder)
    assert done.returncode == 2
    assert "wandb login" in done.stderr


def test_online_runs_hold_the_same_and_the_key_stays_out_of_the_folder(online):
    done, server = online
    assert_runs_match(server.runs, done)
    assert offline_runs(done.folder) == {}
    assert done.results["provenance"]["git_commit"] is None and not list(done.folder.glob("cells/*/system"))
    assert holding(done.folder, KEY) == []
    assert KEY not in done.done.stdout + done.done.stderr


def test_the_view_is_filtered_to_the_sweep_and_marks_the_reference(online):
    done, server = online
    (view,) = server.views.values()
    reference = server.runs[done.results["references"][0]["id"]]
    (run_set,) = view["spec"]["section"]["runSets"]
    (condition,) = run_set["filters"]["filters"]
    assert (condition["key"]["name"], condition["op"], condition["value"]) == ("group", "=", reference.group)
    assert view["spec"]["section"]["customRunColors"] == {reference.id: "#000000"}
    assert {"summary:verdict", "summary:cause"} <= set(run_set["runFeed"]["columnPinned"])
    assert f"{server.url}/{ENTITY}/sweepgrad?nw={view['name'][3:-2]}" in done.done.stdout


def test_every_metric_that_the_view_names_is_logged(online):
    done, server = online
    (view,) = server.views.values()
    run = server.runs[done.cell(accum_steps=2, loss_norm="undivided")["id"]]
    panels = [panel for part in view["spec"]["section"]["panelBankConfig"]["sections"] for panel in part["panels"]]
    lines = [panel["config"] for panel in panels if panel["viewType"] == "Run History Line Plot"]
    for line in lines:
        assert any({line["xAxis"], *line["metrics"]} <= set(row) for row in run.history), line
        assert line["limit"] >= len(server.runs)
    wanted = ("loss", "eval/loss", "eval/miss", "grad_norm", "grad_norm_clipped", "effective_batch", "loss_scale")
    wanted += ("samples_per_second", "loss/fit", "eval/loss/fit")
    ways = [("step", None), ("examples_seen", None), ("step", "accum_steps.value"), ("step", "loss_norm.value")]
    drawn = {(line["metrics"][0], line["xAxis"], line.get("groupBy")) for line in lines}
    assert drawn >= {(name, *way) for name in wanted for way in ways}

    text = repr(view["spec"])
    bars = [name for panel in panels if panel["viewType"] == "Bar Chart" for name in panel["config"]["metrics"]]
    summaries, keys = {*re.findall(r"'summary:([^']+)'", text), *bars}, set(re.findall(r"'config:(\w+)\.value", text))
    assert {"verdict", "cause", "grad_error", "samples_per_second"} <= summaries <= set(run.summary)
    assert {"accum_steps", "loss_norm"} == keys <= set(run.config)


def test_running_a_published_sweep_again_calls_no_server(online):
    done, server = online
    before = len(server.operations)
    again = small_sweep(done.folder.parent, "wandb.mode=auto", env=server.env)
    assert server.operations[before:] == []
    assert "W&B view: " in again.done.stdout


def test_a_failed_cell_shows_as_failed_and_its_retry_finishes_the_same_run(tmp_path):
    grid = ("steps=5", "eval_every=2", "accum_steps=2", "+task_args.fragile=true", "wandb.mode=online")
    with Server() as server:
        failed = small_sweep(tmp_path, grid=grid, env=server.env, status=1)
        assert_runs_match(server.runs, failed)
        run = server.runs[failed.cells[0]["id"]]
        assert (run.exit_code, run.summary["verdict"], run.steps) == (1, "failed", [0, 1, 2])
        assert "this cell broke" in run.summary["error"]

        (tmp_path / "repaired").touch()
        widened = small_sweep(tmp_path, grid=[word.replace("steps=2", "steps=2,4") for word in grid], env=server.env)
        assert_runs_match(server.runs, widened)
        assert (run.exit_code, run.summary["verdict"], run.summary.get("error")) == (0, "equivalent", None)
        assert (run.name, run.steps, len(server.views)) == ("accum_steps=2", STEPS, 1)


def test_a_cell_that_runs_again_on_other_data_gets_a_new_run_in_the_environments_project(tmp_path):
    with Server() as server:
        losses = []
        for factor in ("1", "100"):
            (tmp_path / "factor.txt").write_text(factor)
            env = server.env | {"WANDB_PROJECT": "theirs"}
            done = small_sweep(tmp_path, grid=("steps=3", "wandb.mode=online"), env=env)
            losses.append([row.get("loss") for row in done.history(done.cells[0])])
        assert losses[0] != losses[1] and server.projects == {"theirs"} and len(server.views) == 1
        assert [[row.get("loss") for row in run.history] for run in server.stored.values()] == losses


def test_an_outage_in_mid_sweep_is_warned_of_once_and_sync_makes_it_good(tmp_path):
    with Server() as server:
        server.fault = lambda operation: 500 if operation == "file_stream" else None
        done = small_sweep(tmp_path, "wandb.mode=online", env=server.env | {"SWEEPGRAD_WANDB_WAIT_S": "3"})
        assert (done.done.stdout + done.done.stderr).count("W&B is unavailable") == 1
        assert "python -m sweepgrad sync" in done.done.stdout
        assert_runs_match(offline_runs(done.folder), done)
        assert "W&B is unavailable" in sweepgrad("status", done.folder).stdout

        server.fault = lambda operation: None
        assert sweepgrad("sync", done.folder, env=server.env).returncode == 0
        assert_runs_match(server.runs, done)
    assert "W&B is unavailable" not in sweepgrad("status", done.folder).stdout
    assert holding(done.folder, KEY) == []
