"""Config groups, paired and left-out values, Hydra's flags and its sweepers, as far as no rank is needed."""

import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from config_folder import CHOSEN, write

import sweepgrad
from sweepgrad.cli import completion
from sweepgrad.config import axes, grid
from sweepgrad.config.configs import Configs
from sweepgrad.driver import sweep
from sweepgrad.driver.plan import make_plan
from sweepgrad.folder.store import Store
from sweepgrad.spec.launchers import LocalKeys
from sweepgrad.spec.request import Request


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    write(tmp_path)
    monkeypatch.chdir(tmp_path)


READ = {}  # by the primary config's name. No test edits a config file, so the first test's copy serves all.


def plan(typed, name="train"):
    """As the command makes it, but for Hydra's own config, which takes most of the time."""
    configs = READ[name] = READ.get(name) or Configs([Path("conf").absolute()], name)
    found = grid.read(grid.subgrids(axes.read(shlex.split(typed), configs), configs), configs)
    request = Request(found.cells, found.options, LocalKeys(), Path("out"), "", groups=found.groups, swept=found.swept)
    return make_plan(request, Store(Path("out")), {})


def labels(typed, name="train"):
    made = plan(typed, name)
    return [made.label(cell) for cell in made.cells]


def settings(typed, name="train"):
    made = plan(typed, name)
    return [made.entries[cell].settings for cell in made.cells]


def listed(run, *arguments):
    status, out, error = run("--dry-run", *arguments)
    assert status == 0, error
    return dict(line.split("  run   ") for line in out.splitlines() if "  run  " in line)


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("+Model=Small,large.yaml", "model=small | model=large"),
        ("model=glob(*,exclude=s*) scheduler=glob(*)", "scheduler=cosine | scheduler=floor"),
        ("model=large model/head=linear,deep", "model/head=linear | model/head=deep"),
        ("scheduler=null,cosine", "scheduler=null | scheduler=cosine"),
        ("layout=one,two", "layout=one world_size=1 | layout=two world_size=2"),
        ("optimizer.lr=1,2 optimizer=rms", "task_args.optimizer.lr=1 | task_args.optimizer.lr=2"),
        ("task_args.model.depth=3,4", "task_args.model.depth=3 | task_args.model.depth=4"),
        ("task_args.model.new=3,4", "task_args.model.new=3 | task_args.model.new=4"),
        ("model=small,large lr=1,2 pair=lr,model", "model=small lr=1.0 | model=large lr=2.0"),
        ("seed=1,2 exclude=world_size=4,seed=1", "seed=1 | seed=2"),
        ("seed=1,2 steps=3,4 lr=1 pair=seed+steps+lr", "steps=3 seed=1 | steps=4 seed=2"),
        ("seed=1,2 steps=3,4 pair=[seed,steps] exclude=seed=2,steps=3", "steps=3 seed=1 | steps=4 seed=2"),
        ("amp=off,bf16,fp16 seed=1,2 exclude=AMP=float16,bf16,seed=2 exclude=amp=off", "amp=bf16 | amp=fp16"),
        ("model=small,large seed=1,2 exclude=[{task_args.model.depth:2,seed:1},{model:small,seed:2}]",
         "model=small seed=1 | model=large seed=2"),
        ("world_size=1,2,3 micro_batch=8 accum_steps=auto exclude=world_size=3",
         "world_size=1 accum_steps=8 | world_size=2 accum_steps=4"),
        ("world_size=1,2 micro_batch=8 accum_steps=3", "world_size=1 | world_size=2"),
        ("experiment=rates,models", "experiment=rates model=large lr=0.1 | experiment=rates model=large lr=0.2 | "
         "experiment=models model=large lr=null | experiment=models model=small lr=null"),
        ("task_args/data=here,open task_args.data.path=x", "task_args/data=here|open | task_args/data=here|open"),
    ],
)  # fmt: skip
def test_cells_are_named_by_their_options_and_their_own_keys(typed, expected):
    assert labels(typed) == expected.split(" | ")


def test_groups_of_every_package_reach_the_task_with_their_keys_as_typed(tmp_path):
    (cell,) = settings(
        "model=large scheduler=floor optimizer=rms layout=two task_args/data=here ~task_args.model.depth"
    )
    cosine = {"_target_": "torch.optim.lr_scheduler.CosineAnnealingLR", "_partial_": True, "T_max": 7}
    assert cell.task_args == {
        "model": {"_target_": "nets.mlp", "head": {"Kind": "linear"}},
        "scheduler": cosine | {"eta_min": 0.001},
        "optimizer": {"_target_": "torch.optim.RMSprop", "lr": 0.5},
        "data": {"path": f"{tmp_path}/large"},
    }
    assert (cell.world_size, cell.lr, cell.optimizer, cell.steps) == (2, 0.1, "auto", 3)


def test_a_config_may_have_variables_a_task_as_a_target_and_rules_for_its_grid(tmp_path):
    text = "\ufeffdefaults: [{optimizer: adam}]\r\nTask: {_target_: mine.task, data: '${optimizer}'}\r\nbase: 2\r\n"
    text += "steps: ${base}\r\nseed: [1, 2, 3]\r\nlr: 1, 2, 3\r\nPair: [seed, lr]\r\nexclude:\r\n  - lr: [2, 5]\r\n"
    write(tmp_path, {"conf/other.yaml": text})
    cells = settings("base=4 task.data.lr=9", "other")
    assert [(cell.task, cell.steps, cell.seed, cell.lr) for cell in cells] == [("mine:task", 4, n, n) for n in (1, 3)]
    assert cells[0].task_args["data"] == {"_target_": "torch.optim.Adam", "lr": 9}


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("model=medium", "choose from large, small"),
        ("modle=small", "Did you mean model?"),
        ("task_args/dat=here", "Did you mean task_args/data?"),
        ("model=glob(x*)", "matches none of large, small"),
        ("task_args.model.dpeth=2", "Did you mean depth?"),
        ("+model.depth=2", "Did you mean task_args.model.depth?"),
        ("task_args/data=open", "task_args.data.path is ???"),
        ("task=digits optimizer=adam", "The config has optimizer, which nothing uses"),
        ("seed=1,2 lr=1,2,3 pair=seed,lr", "seed has 2 and lr has 3"),
        ("seed=1,2 pair=seed,lrr", "Did you mean lr?"),
        ("pair=seed", "name two or more"),
        ("exclude=seed=0", "leaves out every cell"),
        ("exclude=sed=0", "Did you mean seed?"),
        ("exclude=amp=fp8", "In exclude: amp=fp8 is not valid"),
        ("exclude=fp16", "give keys with their values"),
        ("accum_steps=auto", "it follows from micro_batch"),
        ("accum_steps=auto micro_batch=8 world_size=3", "Use effective_batch=48 or 72"),
    ],
)
def test_what_cannot_be_meant_is_refused(typed, words):
    with pytest.raises(sweepgrad.BadInput) as raised:
        plan(typed)
    assert words in str(raised.value) and "\n" not in str(raised.value)


def test_python_the_command_and_each_cells_own_command_name_the_same_cells(run):
    keys = {"model": ["small", "large"], "task_args.model.depth": [3, 4], "world_size": 2, "reference": False}
    rules = {"exclude": [{"model": "large", "task_args.model.depth": 4}], "baseline": {"model": "large"}}
    results = sweepgrad.run(config_dir="conf", config_name="train", dry_run=True, **keys, **rules)
    assert results.varying == ["model", "task_args.model.depth"] and not results.references
    assert [tuple(cell.keys.values()) for cell in results.cells] == [("small", 3), ("small", 4), ("large", 3)]
    named = {cell.id: cell.label for cell in results.cells}
    assert listed(run, *shlex.split(results.command)[3:], "hydra/sweeper=basic") == named
    again = shlex.split(results.cells[2].command)[3:]
    assert list(listed(run, *again)) == [results.cells[2].id] and "wandb.mode=disabled" in again


def test_a_reference_is_named_by_its_options_and_not_multiplied_by_workers():
    made = plan("model=small,large world_size=2 num_workers=2,4")
    assert [made.label(cell) for cell in made.references] == ["reference model=small", "reference model=large"]
    assert plan("model=small,large world_size=2 num_workers=2,4 reference=off").cells == made.cells


@pytest.mark.parametrize("file", ["nets.py", "layers.py"])
def test_code_that_a_target_names_is_part_of_the_cell(tmp_path, file):
    typed = "task_args.model._target_=nets.mlp,torch.nn.Identity"
    before = plan(typed).cells
    (tmp_path / file).write_text("# edited\n")
    assert [old == new for old, new in zip(before, plan(typed).cells, strict=True)] == [False, True]


def test_files_are_composed_once_for_each_choice_of_options(monkeypatch):
    READ.clear()
    calls, compose = [], Configs._compose
    monkeypatch.setattr(Configs, "_compose", lambda self, chosen: calls.append(chosen) or compose(self, chosen))
    assert len(settings("model=small,large seed=range(50)")) == 100 and len(calls) == 2


def test_info_and_cfg_show_the_users_config_without_its_secrets(run):
    typed = ["--config-path=conf", "--config-name=train.yaml", "+task_args.data.token=hunter2hunter2"]
    shown = run(*typed, "model=large", "--info")[1]
    assert "model/head/linear" in shown and "T_max: 7" in shown and "hunter2" not in shown
    assert run(*typed, "--cfg", "job", "-p", "task_args.model.depth")[1] == "1\n"


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("-m amp=fp32,", "amp=fp32,bf16 amp=fp32,fp16"),
        ("-cd conf -cn t", "train"),
        ("-cd conf +mod", "+model/ +model="),
        ("-cd conf -cn train model=large task_args.model.h", "task_args.model.head."),
        ("--info ", "all"),
    ],
)
def test_completion(line, offered):
    assert completion.words(f"sweepgrad {line}", [], {"--info": ["all"]}) == offered.split()


def test_completion_in_bash(run):
    script = run("-sc", "install=bash")[1] + f"PATH={shlex.quote(str(Path(sys.executable).parent))}:$PATH\n"
    script += "COMP_LINE='sweepgrad -cd conf model=' COMP_CWORD=3; hydra_bash_completion; echo ${COMPREPLY[@]}"
    assert subprocess.check_output(["bash", "-c", script], text=True).strip() == "model=large model=small"


def test_help_marks_each_fault_and_lists_the_users_groups(run):
    shown = " ".join(run("--help", *CHOSEN)[1].split())
    assert "never WRONG ON PURPOSE: every micro-batch" in shown and "model/head deep, linear" in shown
    assert "compare A B" in shown and not {"threshold", "trial", "sound", "recipe"} & set(shown.split())


OPTUNA = [*CHOSEN, "-m", "hydra/sweeper=optuna", "reference=none"]


@pytest.mark.filterwarnings("ignore:.*declarative_base")
def test_optuna_climbs_the_metric_in_one_sweep_and_survives_failures(run, monkeypatch, tmp_path):
    requests, preview = [], sweep.run

    def train(request, listener):
        """The score peaks at lr=0.1, and the large model fails."""
        requests.append(request)
        quiet = replace(listener, say=lambda _: None)
        planned = preview(replace(request, options=replace(request.options, dry_run=True)), quiet).results
        cells = [
            replace(cell, verdict="equivalent", metrics={"score": -abs(cell.config.lr - 0.1)})
            if cell.config.task_args["model"]["depth"] == 1
            else replace(cell, verdict="failed")
            for cell in planned.cells
        ]
        request.folder.mkdir(exist_ok=True)
        return sweep.Outcome(replace(planned, cells=cells, why_no_best=None), [])

    tables = []
    monkeypatch.setattr(sweep, "run", train)
    monkeypatch.setattr("sweepgrad.report.terminal.print_results", lambda results, *_: tables.append(results))
    typed = [
        "lr=interval(0,1)",
        "model=glob(*)",
        "task_args.data=null,[1],'a b'",
        "best_by=max:score",
        "hydra.sweep.dir=out",
    ]
    status, _, error = run(*OPTUNA, *typed, "hydra.sweeper.n_trials=9", "hydra.sweeper.n_jobs=3")
    (results,) = tables
    assert status == 1 and not error and [len(request.cells) for request in requests] == [3, 6, 9, 9]
    assert [request.has_grown for request in requests] == [False, False, False, True]  # The last only publishes.
    assert requests[2].tried == {cell.id for cell in results.cells[:6]} and len(results.varying) == 3
    assert {str(cell.config.task_args["data"]) for cell in results.cells} == {"None", "[1]", "a b"}
    top = max((cell for cell in results.cells if cell.metrics), key=lambda cell: cell.metrics["score"])
    assert f"lr: {top.config.lr}" in (tmp_path / "out" / "optimization_results.yaml").read_text()


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("lr=interval(0,1)", "Add best_by=max:NAME"),
        ("best_by=loss steps=interval(1,9)", "write int(interval(LOW,HIGH))"),
        ("best_by=max:f1 lr=1,2 hydra.sweeper.direction=minimize", "says the opposite"),
    ],
)
def test_a_search_that_cannot_work_is_refused(run, tmp_path, typed, words):
    status, _, error = run(*OPTUNA, *typed.split())
    assert status == 2 and words in error and not (tmp_path / "sweeps").exists()
