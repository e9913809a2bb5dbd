"""Tasks whose point is not one cause: late faults, and mistakes in the task."""

import subprocess
import sys

from driving import ROOT, TASKS, Sweep, causes, sweep, sweep_arguments


def test_a_fault_that_only_a_later_update_meets_is_found_there_and_strict_gates_on_it(tmp_path):
    arguments = [f"task={TASKS}/plain.py", "effective_batch=24", "+task_args.size=53", "steps=2,4", "accum_steps=2"]
    done = sweep(tmp_path / "sweep", *arguments, "loss_norm=mean_of_means", "strict=yes", status=3)
    assert done.cell(steps=2)["verdict"] == "equivalent"
    assert (causes(done.cell(steps=4)), done.cell(steps=4)["first_step"]) == (["mean_of_means"], 3)


def test_two_tasks_of_one_package_each_run_their_own_code(tmp_path):
    (tmp_path / "ours").mkdir()
    (tmp_path / "ours" / "__init__.py").write_text("from ours import batch_norm, plain\n")
    for kind in ("plain", "batch_norm"):
        (tmp_path / "ours" / f"{kind}.py").write_text(f"import ours\nfrom {kind} import task\n")
    tasks = "task=ours.plain,ours.batch_norm"
    done = sweep(tmp_path / "sweep", tasks, "accum_steps=2", "steps=1", env={"PYTHONPATH": str(TASKS)})
    assert [causes(cell) for cell in done.cells] == [[], ["batch_dependent"]]


TAMPERING = """
import plain
from sweepgrad.training.clipper import Clipper

unscaled = Clipper.unscaled


def tampered(clip):
    clip.parameters[-1].grad[0] += 1e-4
    unscaled(clip)


Clipper.unscaled = tampered
task = plain.task
"""


def test_a_fault_that_no_rule_knows_is_unexplained(tmp_path):
    (tmp_path / "tampering.py").write_text(TAMPERING)
    done = sweep(tmp_path / "sweep", "task=tampering.py", "steps=1", "world_size=2", env={"PYTHONPATH": str(TASKS)})
    (cell,) = done.cells
    assert (cell["verdict"], causes(cell)) == ("differs", ["unexplained"])
    assert "head.bias" in cell["causes"][0]["evidence"]


MISTAKES = """
from mlp import Net, cross_entropy, examples
from sweepgrad import Task

vector_loss = lambda: Task(Net, examples(50), lambda model, batch: model(batch[0]).sum(1))
empty = lambda: Task(Net, [], cross_entropy)
def typo():
    return Task(Net, examples(50), lambda model, batch: model.encoder(batch))
"""


def test_a_mistake_in_a_task_is_reported_once_with_the_users_traceback(tmp_path):
    (tmp_path / "broken.py").write_text("import not_installed\n\ndef task(): ...\n")
    (tmp_path / "mistakes.py").write_text(MISTAKES)
    tasks = "task=mistakes.py:vector_loss,mistakes.py:empty,mistakes.py:typo,broken.py"
    done = sweep(tmp_path / "sweep", tasks, "world_size=1,2", "amp=fp32,bf16", status=1, env={"PYTHONPATH": str(TASKS)})
    assert {cell["verdict"] for cell in done.cells} == {"failed"}
    text = " ".join(done.done.stdout.split())
    for words in ("which is no scalar", "Task.train is empty", 'broken.py", line 1, in <module>', "in <lambda> "):
        assert text.count(words) == 1, text
    assert "sweepgrad/training" not in text


def test_the_minimal_example_runs_as_a_module_from_the_console_script(tmp_path):
    arguments = sweep_arguments(
        tmp_path / "sweep", "task=examples.minimal:task", "world_size=2", "steps=3", "strict=true"
    )
    script = f"{sys.exec_prefix}/bin/sweepgrad"
    subprocess.run([script, *arguments], cwd=ROOT, check=True, capture_output=True)
    assert Sweep(tmp_path / "sweep").cells[0]["verdict"] == "equivalent"
