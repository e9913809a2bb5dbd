"""What people type: it works like the clean form, or is refused with the key, the value and the fix."""

import json
import pickle

import pytest
from driving import ROOT, SCRIPTS, sweepgrad
from hypothesis import given, settings
from hypothesis import strategies as st

from sweepgrad.config import axes
from sweepgrad.config.configs import Configs, at_hand
from sweepgrad.config.overrides import parse
from sweepgrad.config.tree import resolved
from sweepgrad.errors import BadInput
from sweepgrad.spec import values

LOOP = SCRIPTS / "correct.py"
COMPOSED = {}


@pytest.fixture(autouse=True)
def hydras_own_config_is_composed_once(monkeypatch):
    """It takes most of a command's time, and depends only on the groups and hydra.* keys that were typed."""
    load = Configs.load_configuration

    def remembering(configs, name, lines, mode):
        if (key := (configs, *lines)) not in COMPOSED:
            COMPOSED[key] = pickle.dumps(load(configs, name, lines, mode))
        return pickle.loads(COMPOSED[key])

    monkeypatch.setattr(Configs, "load_configuration", remembering)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("wrld_size=2", "Did you mean world_size?"),
        ("learning_rate=1", "Did you mean lr?"),
        ("stauts sweeps", "Did you mean status?"),
        ("+task_args.widht=3", "Did you mean width?"),
        ("clip=1.0", "The norm to clip at is max_norm"),
        ("-m world_size=[1,2]", "with no brackets"),
        ("hydra.sweep.dri=x", "Did you mean hydra.sweep.dir?"),
        ("experiment=conf/experiment/mine.yaml", "--config-dir"),
        ("hydra/launcher=slurm hydra.launcher.mem_gb=4 hydra.launcher.mem_per_gpu=4G", "takes only one"),
        ("hydra/launcher=slurm hydra.launcher.name=a,b", "Leave out commas"),
        ("+hydra.job.env_set.SIZE=${world_size}", "cannot follow the cell"),
        ("hydra.job.env_copy=[PATH,NOT_SET]", "hydra.job.env_copy=NOT_SET is not valid: that variable is not set"),
        ("doctor task=digits", "task=digits: doctor runs cells of its own"),
        ("doctor world_size=2,4", "doctor tries one layout"),
        ("doctor detach=true", "detach=true: doctor runs cells of its own"),
        ("doctor --wait soon", "--wait=soon is not valid"),
        ("+colour=red", "there is no key colour"),
        ("-m amp=fp32,fp8", "amp=fp8 is not valid: choose from fp32, bf16, fp16"),
        ("amp=on", "amp=on is not valid"),
        ("-m world_size=1,0", "world_size=0 is not valid: use a whole number of at least 1"),
        ("accum_steps=2.5", "accum_steps=2.5 is not valid"),
        ("world_size=true", "world_size=true is not valid"),
        ("world_size=9999 micro_batch=1", "Use hydra/launcher=slurm"),
        ("max_norm=0", "use clip=none"),
        ("lr=nan", "lr=nan is not valid"),
        ("world_size=1,2", "Add -m"),
        ("world_size", "has no value"),
        ("~amp", "cannot be removed"),
        ("-m world_size=1,,2", "cannot be read"),
        ("-m lr=interval(0,1)", "is not a list of values"),
        ("-m seed=range(0,1000000000000)", "past the limit of 10,000 cells"),
        ("-m seed=range(101) steps=range(1,101)", "101 seed x 100 steps"),
        ("-m strict=true,false", "cannot be swept"),
        ("task=missing.py", "there is no file"),
        ("task=digit", "Did you mean digits?"),
        (f"task={ROOT}/examples/minimal.py:other", "has no other()"),
        ("task=no.such.module:task", "package.module:function"),
        ("+task_args.limit=inf", "Quote it as text"),
        ("lr=${nowhere}", "nowhere"),
        ("experiment=tuor", "Did you mean tour?"),
        ("hydra/launcher=pbs", "choose from local, slurm"),
        ("hydra.launcher.partition=gpu", "need hydra/launcher=slurm"),
        ("hydra/launcher=slurm hydra.launcher.ranks_per_node=0", "hydra.launcher.ranks_per_node=0 is not valid"),
        ("hydra/launcher=slurm hydra.launcher.additional_parameters.nodes=2", "sets this option itself"),
        ("wandb.mode=sometimes", "wandb.mode=sometimes is not valid"),
        ("detach=true", "needs hydra/launcher=slurm"),
        ("watch=accuracy", "no script= is set"),
        ("script=missing.py", "there is no file"),
        (f"-m script={LOOP} amp=fp32,bf16", "Put {amp} into script="),
        (f"audit {LOOP} --batch {{batch}}", "Did you mean micro_batch?"),
        (f"audit horovodrun python {LOOP}", "starts the ranks itself"),
        ("audit --world-size 2", "name the script"),
        ("hydra.sweep.dir=/dev/null/sweep", "is not a folder that you can write to"),
        ("status nowhere", "is not a sweep's folder"),
        ("--multi", "unrecognized arguments"),
        ("task=~no_such_user/t.py", "there is no user no_such_user"),
        ("script=~no_such_user/t.py", "there is no user no_such_user"),
        ("hydra.sweep.dir=~no_such_user/x", "there is no user no_such_user"),
        ("--config-dir ~no_such_user", "there is no user no_such_user"),
        ("report ~no_such_user", "there is no user no_such_user"),
        (f"hydra.sweep.dir={'x' * 300}", "too long"),
        (f"task={'x' * 300}.py", "too long"),
        ("-m seed=range(1,5,0)", "a step that is not 0"),
        ("-m lr=range(0,inf,0.1)", "finite numbers"),
        ("-m seed=range(5,1)", "has no values"),
        ("-m seed=sort(range(1,5,0))", "seed=sort(range(1,5,0))"),
        ("-m seed=shuffle(range(0,1000000000))", "past the limit of 10,000 cells"),
        ("-m seed=int(range(1000000000,0,-1))", "past the limit of 10,000 cells"),
        ("-m seed=range(a,b)", "cannot be read"),
        ("-m seed=glob(*)", "picks from a config group"),
        ("+task_args.width=[é,b]", "put text in quotes"),
        ('+task_args.width="open', "put text in quotes"),
        ("+task_args.größe=3", "cannot be a key's name"),
        ("seed=${", "close it with }"),
        ("-m world_size=1, 2", "Leave no space in a list"),
        ("wandb=maybe", "wandb.mode=maybe is not valid"),
        ("-m amp=fp32,é", "amp=é is not valid"),
        (f"-m script={LOOP} compile=true,false", "It is for tasks only"),
        ("steps=all", "a task has no end of its own"),
        ("+script_args.width=4", "A task takes +task_args.width"),
        (f"script={LOOP} steps=some", "A script also takes all"),
        (f"script={LOOP} best_by=loss size=small", "these cells train the real model"),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(run, tmp_path, arguments, words):
    status, _, error = run(*arguments.split())
    assert status == 2 and words in error and error.count("\n") == 1, error
    assert not any(tmp_path.iterdir())


def cell_ids(run, *arguments):
    status, out, error = run("--dry-run", *arguments)
    assert status == 0, error
    return [line.split()[0] for line in out.splitlines() if "  run  " in line]


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ("amp=off", "amp=fp32"),
        ("AMP=Float16 Clip=Each-Micro", "amp=fp16 clip=each_micro"),
        ("clip=None", "clip=none"),
        ("clip=null", "clip=false"),
        ("+world-size=2.0 lr=1e-3", "world_size=2 lr=0.001"),
        ("task=Digits task_args.width=8", "task=digits +task_args.width=8"),
        ("experiment=Tour.yaml hydra/launcher=LOCAL", "experiment=tour"),
        ("-m world_size=1,2,", "-m world_size=1,2"),
        ("+task_args={width:8} wandb=off wandb.project=p", "+task_args.width=8"),
        ("world_size=2,", "world_size=2"),
        ("accum_steps=2 world_size=${accum_steps}", "accum_steps=2 world_size=2"),
    ],
)
def test_a_command_line_as_typed_names_the_same_cells(run, typed, clean):
    assert cell_ids(run, *typed.split()) == cell_ids(run, *clean.split()) != []


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("~/data.csv", ["~/data.csv"]),
        ("données.csv", ["données.csv"]),
        ("data (1).csv", ["data (1).csv"]),
        ("data(1,2)", ["data(1,2)"]),
        ("it's.csv", ["it's.csv"]),
        ("a=b&c#d", ["a=b&c#d"]),
        ('données.csv,3,"a,b",[1,2],data (1).csv,', ["données.csv", 3, "a,b", [1, 2], "data (1).csv"]),
    ],
)
def test_text_needs_no_quotes(typed, meant):
    assert axes.read([f"task_args.x={typed}"], at_hand([], None))["task_args.x"].values == meant


@given(st.text(st.sampled_from("a1 \\'\",=(){}[]:é$~"), max_size=12))
def test_any_value_is_read_or_refused_in_our_own_words(value):
    try:
        assert axes.read([f"task_args.x={value}"], at_hand([], None))["task_args.x"].values
    except BadInput as error:
        assert "cannot be read. Write a list" in str(error)


def test_a_script_argument_may_be_longer_than_a_file_name(run):
    assert cell_ids(run, f"script={LOOP} --config {'x' * 295}.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_experiment_file_as_saved_on_windows(run, tmp_path, encoding):
    text = "Task: digits\nAMP: no\nclip: Off\n"
    text += "hydra:\n  sweeper:\n    params:\n      World_Size: 1, 2\n      seed: [0, 1]\n"
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "mine.yaml").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    clean = cell_ids(run, "-m", "task=digits", "clip=none", "world_size=1,2", "seed=0,1")
    assert cell_ids(run, "--config-dir", str(tmp_path), "experiment=mine") == clean and len(clean) == 4


def test_an_experiment_file_may_hold_lists_and_dotted_keys(run, tmp_path):
    (tmp_path / "experiment").mkdir()
    text = "world_size: [1, 2]\namp: off, bf16\nwandb.mode: off\nwandb.project: mine\ntask_args.width: 8\n"
    (tmp_path / "experiment" / "mine.yaml").write_text(text)
    clean = cell_ids(run, "-m", "world_size=1,2", "amp=fp32,bf16", "+task_args.width=8")
    assert cell_ids(run, "--config-dir", str(tmp_path), "experiment=mine") == clean and len(clean) == 4


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"format": 1}', "is damaged"),
        ('{"format": 1, "na', "is damaged"),
        ('{"a": 1}', "is not a sweep's"),
        ("[]", "is not a sweep's"),
    ],
)
def test_a_sweep_file_that_is_not_ours_is_refused(run, tmp_path, text, words):
    (tmp_path / "sweep.json").write_text(text)
    status, _, error = run("status", ".")
    assert status == 2 and words in error


def test_every_experiment_is_a_valid_grid_that_the_command_line_can_narrow(run):
    names = [path.stem for path in (ROOT / "conf" / "experiment").iterdir()]
    assert len(names) >= 7 and all(len(cell_ids(run, f"experiment={name}")) > 2 for name in names)
    assert len(cell_ids(run, "experiment=full")) == 144
    assert len(cell_ids(run, "experiment=full", "world_size=1")) == 48


def test_cfg_shows_the_grid_and_the_values(run):
    _, shown, _ = run("-m", "--cfg", "job", "amp=fp32,bf16", "seed=3")
    assert "# swept: amp=fp32,bf16" in shown and "seed: 3" in shown and "steps: 100" in shown
    assert "ranks_per_node: 8" in run("--cfg", "hydra", "hydra/launcher=slurm")[1]


@pytest.mark.parametrize("name", ["results.json", "summary.md", "report.html"])
@pytest.mark.parametrize("beside", ["data", "locks", "cells"])
def test_a_folder_of_someone_elses_files_is_left_alone(run, tmp_path, name, beside):
    (tmp_path / beside).mkdir()
    (tmp_path / name).write_text("mine")
    status, _, error = run("hydra.sweep.dir=.")
    assert status == 2 and f"holds a {name} that is not a sweep's" in error
    assert (tmp_path / name).read_text() == "mine" and len(list(tmp_path.rglob("*"))) == 2


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "sweep.json").write_text(json.dumps({"format": 99}))
    done = sweepgrad("report", tmp_path)
    assert done.returncode == 2 and "Upgrade sweepgrad" in done.stderr


@given(st.text(st.sampled_from("ab \\'\",={}[]:é$#"), min_size=1).filter(lambda text: "${" not in text))
def test_text_survives_being_written_as_an_override(text):
    (override,) = parse([f"+task_args.name={values.as_override(text)}"])
    assert override.value() == text


@settings(max_examples=30)
@given(st.dictionaries(*[st.text(st.sampled_from("a01 \\'\",.:é${}"), max_size=4)] * 2, max_size=2))
def test_a_dict_with_any_keys_survives_being_written_as_an_override(argument):
    (override,) = parse([f"+task_args.name={values.as_override({'inner': argument})}"])
    assert json.dumps(resolved({"name": override.value()})) == json.dumps({"name": {"inner": argument}})
