"""The example scripts show their faults, their fixes and the loops are right, and the experiments answer."""

import re
import shutil

import pytest
from driving import ROOT, causes, first_and_thorough, sweep

from sweepgrad.cli import audit

EXAMPLES = {
    "zero_grad_inside_accumulate": ["gradients_dropped"],
    "kept_batch_and_schedule": ["effective_batch", "lr_schedule"],
    "accuracy_never_gathered": ["metric_mismatch"],
    "fp16_undivided_loss": ["gradient_scale"],
    "growing_clip": ["clip_each_micro"],
}


@pytest.mark.parametrize("name", first_and_thorough(*EXAMPLES))
def test_an_example_and_its_fix(tmp_path, name):
    """Both in one sweep, with the keys that the docstring's command stands for."""
    folder = shutil.copytree(ROOT / "examples" / "scripts", tmp_path / "scripts")
    source = (folder / f"{name}.py").read_text()
    (folder / "fixed.py").write_text(re.sub(r"^( *).*  # fix: (.*)$", r"\1\2", source, flags=re.MULTILINE))
    keys = audit.overrides(re.search(r"^sweepgrad audit (.*)$", source, re.MULTILINE)[1].split())
    (script,) = (key for key in keys if key.startswith("script="))
    both = f"{script},{script.removeprefix('script=').replace(f'{name}.py', 'fixed.py')}"
    done = sweep(folder / "sweep", *(both if key == script else key for key in keys))
    assert [(cell["verdict"], causes(cell)) for cell in done.cells] == [("differs", EXAMPLES[name]), ("equivalent", [])]


@pytest.mark.parametrize(
    ("command", "keys"),
    [
        (
            "accumulate_and_clip.py --micro-batch {micro_batch} --accum-steps {accum_steps} --amp {amp}",
            ["accum_steps=4", "amp=fp16"],
        ),
        ("same_on_any_gpus.py --batch {effective_batch}", ["watch=accuracy"]),
    ],
    ids=["accumulate_and_clip", "same_on_any_gpus"],
)
def test_a_correct_loop_is_equivalent(tmp_path, command, keys):
    loops = ROOT / "examples" / "loops"
    (cell,) = sweep(tmp_path / "sweep", f'script="{command}"', "world_size=2", *keys, cwd=loops).cells
    assert (cell["verdict"], cell["unjudged"]) == ("equivalent", [])


def experiment(tmp_path, name, *keys):
    """Its sweep, and its answer on one line."""
    done = sweep(tmp_path / "sweep", f"experiment={name}", *keys)
    assert done.done.stdout.startswith(f"Question: {done.results['question']}\n")
    answer = " ".join(done.done.stdout.partition("Answer:")[2].split())
    assert "examples/loops/" in answer
    return done, answer


def test_slower_with_accumulation(tmp_path):
    done, answer = experiment(tmp_path, "slower_with_accumulation", "steps=40")
    good, bad = (done.cell(accum_steps=16, clip="after_sync", loss_norm=norm) for norm in ("count", "divided_twice"))
    assert {cause for cell in done.cells for cause in causes(cell)} == {"gradient_scale"}
    assert done.done.stdout.count("gradient_scale (bug), 3 cells") == 1
    evidence = "the gradient is 0.25 times the reference's, which is one over the number of micro-batches"
    assert done.cell(accum_steps=4, loss_norm="divided_twice")["causes"][0]["evidence"].startswith(evidence)
    assert bad["metrics"]["loss"] > 2 * good["metrics"]["loss"] and bad["clipped_steps"] == 0 < good["clipped_steps"]
    assert "fired in 0 of 40 updates" in answer and "clip=none gives the same numbers" in answer
    assert "zero_grad_inside_accumulate.py" in answer


@pytest.mark.thorough
def test_four_gpus_worse_than_one(tmp_path):
    done, answer = experiment(tmp_path, "four_gpus_worse_than_one", "world_size=4")
    good, bad = done.cell(micro_batch=8), done.cell(micro_batch=32, lr=0.003, epochs=2)
    assert (causes(good), causes(bad)) == ([], ["effective_batch"]) and bad["examples_seen"] == good["examples_seen"]
    assert bad["config"]["steps"] / good["config"]["steps"] == pytest.approx(0.25, abs=0.01)
    assert all(cell["metrics"]["loss"] < bad["metrics"]["loss"] / 2 for cell in done.cells if cell != bad)
    assert "micro_batch=8 trains as one process does" in answer and answer.count("closes the gap") == 3


@pytest.mark.thorough
def test_accuracy_is_a_quarter(tmp_path):
    done, answer = experiment(tmp_path, "accuracy_is_a_quarter")
    good, bad = done.cells[0], done.cells[-1]
    assert [causes(cell) for cell in done.cells] == [[], [], [], ["metric_mismatch"]]
    assert bad["metrics"]["accuracy"] / good["metrics"]["accuracy"] == pytest.approx(0.25, abs=0.02)
    assert f"accuracy {bad['metrics']['accuracy']:.4f}" in answer and "the numbers are miscounted" in answer


def test_the_task_examples_are_short():
    assert all(len(path.read_text().splitlines()) < 40 for path in (ROOT / "examples").glob("*.py"))
