"""Verdicts and causes on tasks."""

import subprocess
import sys

import pytest
from driving import ROOT, TASKS, Sweep, causes, sweep, sweep_arguments

MODELS = [f"task={TASKS}/models.py", "effective_batch=24", "+task_args.size=48", "steps=3"]
EQUIVALENT = [
    "plain", "dropout", "noise", "tied", "lazy", "unused", "class_weights", "ignored", "dict", "augmented", "masking",
    "checkpoint", "reentrant", "reentrant_shared", "penalty", "fused", "head_only", "no_float64", "small_memory",
    "killed_by_memory", "zero_head", "scripted", "masked", "own_generator",
]  # fmt: skip
DIFFER = {
    "batch_norm": "batch_dependent",
    "negatives": "batch_dependent",
    "class_weights_no_count": "mean_of_means",
    "ignored_no_count": "mean_of_means",
    "mean_over_masked_no_count": "mean_of_means",
    "spectral": "batch_dependent",
    "running_centre": "batch_dependent",
    "zero_head_with_spread": "batch_dependent",
    "root": "batch_dependent",
    "summed": "gradient_scale",
    "by_world_size": "unexplained",
}
INCONCLUSIVE = {
    "not_a_number": "not finite",
    "unseeded_data": "other examples in another process",
    "closure_counter": "two different losses",
}


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    kinds = f"+task_args.kind={','.join([*EQUIVALENT, *DIFFER, *INCONCLUSIVE])}"
    return sweep(
        tmp_path_factory.mktemp("tasks") / "sweep", *MODELS, kinds, "world_size=2", "accum_steps=2", "amp=fp32,fp16"
    )


@pytest.mark.parametrize("kind", EQUIVALENT)
def test_a_users_task_needs_no_change(tasks, kind):
    for amp in ("fp32", "fp16"):
        cell = tasks.cell(kind=kind, amp=amp)
        assert (cell["verdict"], cell["first_step"]) == ("equivalent", None), cell
        assert cell["grad_error"] <= cell["tolerance"] < (1e-4 if amp == "fp32" else 0.05)


@pytest.mark.parametrize("kind", DIFFER)
def test_an_objective_that_does_not_split_is_named(tasks, kind):
    for amp in ("fp32", "fp16"):
        cell = tasks.cell(kind=kind, amp=amp)
        assert (cell["verdict"], causes(cell), cell["first_step"]) == ("differs", [DIFFER[kind]], 1), cell
        assert cell["grad_error"] > cell["tolerance"]
        assert cell["causes"][0]["kind"] == ("recipe" if DIFFER[kind] == "batch_dependent" else "bug")
        assert ("Add count=" in cell["causes"][0]["fix"]) == kind.endswith("no_count")


@pytest.mark.parametrize("kind", INCONCLUSIVE)
def test_what_cannot_be_told_is_inconclusive(tasks, kind):
    cell = tasks.cell(kind=kind, amp="fp32")
    assert cell["verdict"] == "inconclusive" and INCONCLUSIVE[kind] in cell["reason"], cell


def test_a_partial_judgement_says_what_it_left_out(tasks):
    assert any("did not run in float64" in note for note in tasks.cell(kind="no_float64", amp="fp32")["notes"])
    for kind in ("small_memory", "killed_by_memory"):
        unjudged = " ".join(tasks.cell(kind=kind, amp="fp32")["unjudged"])
        assert "The whole batch did not run at once" in unjudged and "single-process run" in unjudged
    assert tasks.cell(kind="not_a_number", amp="fp32")["metrics"]["loss"] is None


# A setting, its cause, and when it is a fault at all.
FAULTS = {
    "clip=each_micro": ("clip_each_micro", lambda c: c["accum_steps"] > 1),
    "clip=each_micro_growing": ("clip_each_micro", lambda c: c["accum_steps"] > 1),
    "clip=before_sync": ("clip_before_sync", lambda c: c["world_size"] > 1),
    "clip=each_bucket": ("clip_before_sync", lambda c: c["world_size"] > 1),
    "clip=before_unscale": ("clip_before_unscale", lambda c: c["amp"] == "fp16"),
    "sync=never": ("ranks_not_synced", lambda c: c["world_size"] > 1),
    "loss_norm=mean_of_means": ("mean_of_means", lambda c: c["world_size"] * c["accum_steps"] > 1),
    "loss_norm=undivided": ("gradient_scale", lambda c: c["accum_steps"] > 1),
    "loss_norm=divided_twice": ("gradient_scale", lambda c: c["accum_steps"] > 1),
    "metrics=rank_local": ("metric_mismatch", lambda c: c["world_size"] > 1),
    "metrics=padded": ("metric_mismatch", lambda c: c["world_size"] > 1),
    "micro_batch=24": ("effective_batch", lambda c: c["world_size"] * c["accum_steps"] > 1),
}


@pytest.mark.parametrize("key", ["clip", "sync", "loss_norm", "metrics", "micro_batch"])
def test_each_variant_is_one_fault_and_only_where_it_acts(tmp_path, key):
    values = [setting.partition("=")[2] for setting in FAULTS if setting.startswith(f"{key}=")]
    layouts = ["world_size=1,2", "accum_steps=1,4", "amp=bf16,fp16"]
    luck = (
        "max_norm=1000" if key == "clip" else "max_norm=0.001"
    )  # An idle clip hides some faults, an active one others.
    done = sweep(
        tmp_path / "sweep", *MODELS, "+task_args.kind=class_weights", *layouts, luck, f"{key}={','.join(values)}"
    )
    for cell in done.cells:
        cause, acts = FAULTS[f"{key}={cell['config'][key]}"]
        assert (cell["verdict"], causes(cell)) == (
            ("differs", [cause]) if acts(cell["config"]) else ("equivalent", [])
        ), cell
    if key == "loss_norm":
        evidence = done.cell(world_size=2, accum_steps=4, amp="bf16", loss_norm="undivided")["causes"][0]["evidence"]
        assert evidence == "the gradient is 4.00 times the reference's, which is the number of micro-batches"
        assert done.done.stdout.count("gradient_scale (bug), 8 cells") == 1


def test_a_fault_that_only_a_later_update_meets_is_found_there_and_strict_gates_on_it(tmp_path):
    arguments = [f"task={TASKS}/models.py", "effective_batch=24", "+task_args.size=53", "steps=2,4", "accum_steps=2"]
    done = sweep(tmp_path / "sweep", *arguments, "loss_norm=mean_of_means", "strict=yes", status=3)
    assert done.cell(steps=2)["verdict"] == "equivalent"
    assert (causes(done.cell(steps=4)), done.cell(steps=4)["first_step"]) == (["mean_of_means"], 3)


def test_a_rare_ignored_label_is_found_whichever_update_holds_it(tmp_path):
    done = sweep(
        tmp_path / "sweep", *MODELS, "+task_args.kind=rarely_ignored_no_count", "accum_steps=2", "seed=0,1,2,3"
    )
    assert [causes(cell) for cell in done.cells] == [["mean_of_means"]] * 4
    assert max(cell["first_step"] for cell in done.cells) > 1


def test_negatives_gathered_across_ranks_split_over_ranks_but_not_over_micro_batches(tmp_path):
    done = sweep(tmp_path / "sweep", *MODELS, "+task_args.kind=gathered_negatives", "world_size=2", "accum_steps=1,2")
    assert [(cell["verdict"], causes(cell)) for cell in done.cells] == [
        ("equivalent", []),
        ("differs", ["batch_dependent"]),
    ]


def test_complex_weights(tmp_path):
    (cell,) = sweep(tmp_path / "sweep", *MODELS, "+task_args.kind=complex", "world_size=2", "accum_steps=2").cells
    assert cell["verdict"] == "equivalent"


def test_two_tasks_of_one_package_each_run_their_own_code(tmp_path):
    (tmp_path / "ours").mkdir()
    (tmp_path / "ours" / "__init__.py").write_text("from ours import batch_norm, plain\n")
    for kind in ("plain", "batch_norm"):
        (tmp_path / "ours" / f"{kind}.py").write_text(
            f"import ours, models\ntask = lambda: models.task('{kind}', 48)\n"
        )
    tasks = "task=ours.plain,ours.batch_norm"
    done = sweep(tmp_path / "sweep", tasks, "accum_steps=2", "steps=1", env={"PYTHONPATH": str(TASKS)})
    assert [causes(cell) for cell in done.cells] == [[], ["batch_dependent"]]


TAMPERING = """
import models
from sweepgrad.training.clipper import Clipper

unscaled = Clipper.unscaled


def tampered(clip):
    clip.parameters[-1].grad[0] += 1e-4
    unscaled(clip)


Clipper.unscaled = tampered
task = models.task
"""


def test_a_fault_that_no_rule_knows_is_unexplained(tmp_path):
    (tmp_path / "tampering.py").write_text(TAMPERING)
    done = sweep(tmp_path / "sweep", "task=tampering.py", "steps=1", "world_size=2", env={"PYTHONPATH": str(TASKS)})
    (cell,) = done.cells
    assert (cell["verdict"], causes(cell)) == ("differs", ["unexplained"])
    assert "head.bias" in cell["causes"][0]["evidence"]


def test_a_mistake_in_a_task_is_reported_once_with_the_users_traceback(tmp_path):
    (tmp_path / "broken.py").write_text("import not_installed\n\ndef task(kind): ...\n")
    tasks = f"task={TASKS}/models.py,broken.py"
    done = sweep(
        tmp_path / "sweep", tasks, "+task_args.kind=vector_loss,empty,typo", "world_size=1,2", "amp=fp32,bf16", status=1
    )
    assert {cell["verdict"] for cell in done.cells} == {"failed"}
    text = " ".join(done.done.stdout.split())
    for words in ("which is no scalar", "Task.train is empty", 'broken.py", line 1, in <module>', "in <lambda> "):
        assert text.count(words) == 1, text
    assert "sweepgrad/training" not in text


@pytest.mark.parametrize(
    ("experiment", "named"),
    [
        ("slower_with_accumulation", {"gradient_scale"}),
        ("four_gpus_worse_than_one", {"effective_batch"}),
        ("accuracy_is_a_quarter", {"metric_mismatch"}),
    ],
)
def test_an_experiment_shows_its_symptom(tmp_path, experiment, named):
    done = sweep(tmp_path / "sweep", f"experiment={experiment}")
    assert {cause for cell in done.cells for cause in causes(cell)} == named
    good, bad = done.cells[0], done.cells[-1]
    if experiment == "slower_with_accumulation":
        assert (
            bad["metrics"]["loss"] > 2 * good["metrics"]["loss"] and bad["clipped_steps"] == 0 < good["clipped_steps"]
        )
    elif experiment == "four_gpus_worse_than_one":
        assert bad["examples_seen"] == good["examples_seen"] and bad["metrics"]["loss"] > good["metrics"]["loss"]
        assert bad["config"]["steps"] / good["config"]["steps"] == pytest.approx(0.25, abs=0.01)
    else:
        assert bad["metrics"]["accuracy"] / good["metrics"]["accuracy"] == pytest.approx(0.25, abs=0.02)


def test_the_minimal_example_runs_as_a_module_from_the_console_script(tmp_path):
    arguments = sweep_arguments(
        tmp_path / "sweep", "task=examples.minimal:task", "world_size=2", "steps=3", "strict=true"
    )
    script = f"{sys.exec_prefix}/bin/sweepgrad"
    subprocess.run([script, *arguments], cwd=ROOT, check=True, capture_output=True)
    assert Sweep(tmp_path / "sweep").cells[0]["verdict"] == "equivalent"
