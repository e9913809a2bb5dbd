"""Each example script shows its fault with the command in its docstring, and its marked fix mends it."""

import re
import shutil

import pytest
from driving import ROOT, Sweep, causes, sweepgrad

EXAMPLES = {
    "zero_grad_inside_accumulate": ["gradients_dropped"],
    "kept_batch_and_schedule": ["effective_batch", "lr_schedule"],
    "accuracy_never_gathered": ["metric_mismatch"],
    "fp16_undivided_loss": ["gradient_scale"],
    "growing_clip": ["clip_each_micro"],
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_and_its_fix(tmp_path, name):
    folder = shutil.copytree(ROOT / "examples" / "scripts", tmp_path / "scripts")
    source = (folder / f"{name}.py").read_text()
    arguments = re.search(r"^sweepgrad audit (.*)$", source, re.MULTILINE)[1].split()

    def audit():
        done = sweepgrad("audit", "--dir=sweep", "--set=wandb.mode=off", *arguments, cwd=folder)
        assert done.returncode == 0, done.stdout + done.stderr
        (cell,) = Sweep(folder / "sweep").cells
        return cell["verdict"], causes(cell)

    assert audit() == ("differs", EXAMPLES[name])
    (folder / f"{name}.py").write_text(re.sub(r"^( *).*  # fix: (.*)$", r"\1\2", source, flags=re.MULTILINE))
    assert audit() == ("equivalent", [])


def test_the_task_examples_are_short():
    assert all(len(path.read_text().splitlines()) < 40 for path in (ROOT / "examples").glob("*.py"))
