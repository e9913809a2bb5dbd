"""A script is searched by its own flags and by what it logs."""

import json

import pytest
from driving import causes, check, first_and_thorough, sweep
from searching import SCRIPT, TWO_RANKS, alone, with_the_scripts
from wandb_server import Server

TOKEN = "Zq7xT2mK9vTb4LpRw8"


@pytest.fixture
def home(tmp_path):
    return with_the_scripts(tmp_path)


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    home = with_the_scripts(tmp_path_factory.mktemp("search"))
    grid = ["lr=0.001,0.03", "seed=0,1", "+script_args.undivided=false,true", "best_by=val/accuracy"]
    fixed = ["+script_args.logger=wandb", "+script_args.accum_steps=2", f"+script_args.hub_token={TOKEN}"]
    with Server() as server:
        done = sweep(
            home / "sweep", SCRIPT, *grid, *fixed, "+script_args.epochs=6", "wandb.mode=online", env=server.env
        )
    return done, server


def test_a_cell_ends_with_the_numbers_of_the_script_alone(searched, tmp_path):
    done, _ = searched
    (cell,) = (one for one in done.cells if one["label"] == "seed=1 lr=0.03 script_args.undivided=false")
    plain = alone(tmp_path, f"{TWO_RANKS} train.py -l 0.03 --seed 1 --accum_steps 2 --epochs 6")
    rows = [row for row in done.history(cell) if "val/loss" in row]
    assert [row["step"] for row in rows] == [20, 40, 60, 80, 100, 120]
    assert [row["val/loss"] for row in rows] == plain["val/loss"]
    assert [row["grad_norm"] for row in rows] == pytest.approx(plain["norm"], rel=1e-5)
    assert cell["metrics"]["val/accuracy"] == plain["val/accuracy"][-1]
    assert cell["metrics"]["logged/loss"] == plain["loss"][-1]  # The history has a loss of its own.
    assert [cell[name] for name in ("updates", "stopped_early", "effective_batch")] == [120, False, 32]
    assert cell["examples_seen"] == 6 * 640 and done.results["best"]["config"]["lr"] == 0.03
    assert not list(done.path(cell).glob("*ledger*")) and not (done.folder.parent / "last.pt").exists()


def test_rates_and_seeds_share_an_audit_and_another_flag_has_its_own(searched):
    done, _ = searched
    assert done.results["varying"] == ["seed", "lr", "script_args.undivided"]
    shared = {(cell["keys"]["script_args.undivided"], cell["verdict_from"], *causes(cell)) for cell in done.cells}
    assert sorted((wrong, *found) for wrong, _, *found in shared) == [(False,), (True, "gradient_scale")]
    assert len(done.results["audits"]) == 4 and done.results["references"] == []
    said = " ".join(done.done.stdout.split())
    assert "4 cells with script_args.undivided=false share the verdict of one audit" in said
    assert all("after the first 100" in " ".join(cell["unjudged"]) for cell in done.cells)


def test_each_cell_is_one_run_with_the_scripts_curves_and_config_and_no_secret(searched):
    done, server = searched
    assert len(server.stored) == 8 and "theirs" not in server.projects
    for cell in done.cells:
        run = server.runs[cell["id"]]
        assert run.steps == list(range(1, 121)) and run.summary["verdict"] == cell["verdict"]
        assert [row.get("val/accuracy") for row in run.history] == [
            row.get("val/accuracy") for row in done.history(cell)
        ]
        assert (run.config["learning_rate"], run.config["width"]) == (cell["config"]["lr"], 16)
        assert TOKEN not in json.dumps([run.config, run.summary])
    assert "val/accuracy" in json.dumps(list(server.views.values()))
    shown = [done.folder / name for name in ("results.json", "report.html")]
    assert not any(TOKEN in path.read_text() for path in [*shown, *done.folder.rglob("script_config.json")])
    assert TOKEN not in done.done.stdout


def test_tensorboard_and_mlflow_give_the_same_metrics_and_a_cut_is_said(home):
    done = sweep(home / "sweep", SCRIPT, "+script_args.logger=tensorboard,mlflow", "probe=false", "steps=90")
    first, second = done.cells
    assert first["metrics"] == second["metrics"] and 0.8 < first["metrics"]["val/accuracy"] <= 1
    assert second["script_config"]["width"] == "16" and (first["updates"], first["stopped_early"]) == (90, True)
    assert "stopped after 90 updates" in " ".join(done.done.stdout.split())


@pytest.mark.parametrize(
    ("command", "metric"),
    [
        pytest.param(f"{TWO_RANKS} with_trainer.py", "eval_accuracy", id="Trainer"),
        pytest.param(
            "python with_lightning.py --devices 2", "val/accuracy", id="Lightning", marks=pytest.mark.thorough
        ),
    ],
)
def test_a_frameworks_default_logger_is_heard(home, command, metric):
    done = sweep(home / "sweep", f'script="{command}"', "lr=0.0001,0.03", f"best_by={metric}", "audit_steps=6")
    slow, fast = done.cells
    assert slow["metrics"][metric] < 0.8 < fast["metrics"][metric] and done.results["best"]["label"] == "lr=0.03"
    assert [row["step"] for row in done.history(fast) if metric in row] == [40, 80, 120]
    assert (fast["verdict"], fast["effective_batch"]) == ("equivalent", 16) and 0.03 in fast["script_config"].values()


@pytest.mark.parametrize("parser", first_and_thorough("yaml", "hydra", "click"))
def test_a_value_reaches_a_config_file_a_hydra_key_or_an_unknown_parser(home, parser):
    (home / "conf.yaml").write_text(text := "name: é  # a comment\nmodel: {depth: 1, width: 3}\noptim:\n  lr: 0.1\n")
    keys = ["+script_args.width=2,5", "lr=1e-5", '+script_args.name="b-c"', "probe=false"]
    done = sweep(home / "sweep", f'script="PARSER={parser} python configured.py"', *keys)
    assert [cell["metrics"] for cell in done.cells] == [{"width": width, "rate": 1e-5} for width in (2, 5)]
    assert [cell["label"] for cell in done.cells] == ["script_args.width=2", "script_args.width=5"]
    assert done.cells[0]["script_config"] == {"name": "b-c"} and done.cells[0]["effective_batch"] == 6
    assert (home / "conf.yaml").read_text() == text


def test_all_that_cannot_reach_the_script_is_refused_together(home):
    keys = ["+script_args.widht=2,4", "+script_args.logger=csv", "+script_args.epochs=1.5", "clip=none,after_sync"]
    said = sweep(home / "sweep", SCRIPT, *keys, "weight_decay=0.1,0.2", status=2).done.stderr
    for text in ("Did you mean width?", "takes one of wandb", "takes a whole number", "clip=none,after_sync cannot"):
        assert text in said
    assert "weight_decay=0.1,0.2 cannot reach the script" in said  # It has the flag, and does nothing with it.
    assert not (home / "sweep/sweep.json").exists()


def test_several_numbers_are_watched_and_only_the_wrong_one_is_named(home):
    command = f'script="{TWO_RANKS} train.py --logger wandb --own_share --epochs 1"'
    (cell,) = sweep(home / "sweep", command, "watch=val/accuracy,val/loss").cells
    assert causes(cell) == ["metric_mismatch"] and check(cell, "metrics")["answer"] == "differs"
    assert "val/loss" in cell["causes"][0]["evidence"] and "accuracy" not in cell["causes"][0]["evidence"]
    assert list(cell["metrics"]) == ["val/accuracy", "val/loss", "logged/loss", "norm", "graphs"]


@pytest.mark.parametrize(
    ("what", "names"),
    [
        (["task=digits", "steps=300", "reference=none"], "only loss, accuracy"),
        pytest.param(
            [SCRIPT, "+script_args.logger=wandb", "probe=false"], "only val/accuracy", marks=pytest.mark.thorough
        ),
    ],
)
def test_a_best_by_that_is_not_reported_stops_the_sweep_after_its_first_cell(home, what, names):
    done = sweep(home / "sweep", *what, "seed=range(0,30)", "best_by=acuracy", status=2)
    assert names in done.done.stderr and "Did you mean" in done.done.stderr
    assert 1 <= sum(bool(cell["metrics"]) for cell in done.cells) < 10


@pytest.mark.thorough
def test_each_cells_own_config_file_gets_the_values_and_a_finished_real_run_is_kept(home):
    for name in "ab":
        (home / f"{name}.yaml").write_text(f"name: {name}\nmodel: {{width: 3}}\noptim: {{lr: 0.1}}\n")
    keys = ['script="PARSER=yaml CONFIG=a.yaml python configured.py"', "+script_args.CONFIG=a.yaml,b.yaml"]
    keys += ["+script_args.width=5", "lr=0.02", "probe=false", "files=in_place"]
    done = sweep(home / "sweep", *keys)
    assert [(cell["script_config"]["name"], cell["metrics"]) for cell in done.cells] == [
        (name, {"width": 5, "rate": 0.02}) for name in "ab"
    ]
    assert len(list(home.glob("wandb/*/files/net.pt"))) == 2 and "0 to run" in sweep(home / "sweep", *keys).done.stdout
