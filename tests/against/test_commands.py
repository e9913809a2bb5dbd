"""Where and how the two commands run, and how the answer is shown."""

import shlex
import shutil
import site
import subprocess
import venv
from pathlib import Path

import pairs
import pytest
from driving import ROOT, causes, sweep, sweepgrad

import sweepgrad as api

NOT_THERE = ("sweepgrad", "psutil", "h11", "trustme", "cryptography", "hydra", "omegaconf", "rich", "submitit", "wandb")


def test_the_example_shows_the_lost_clip_and_schedule_as_the_docs_say(audit, tmp_path):
    shutil.copytree(ROOT / "examples" / "port", tmp_path, dirs_exist_ok=True)
    page = (ROOT / "docs" / "ports-and-resumes.md").read_text()
    command = next(line for line in page.splitlines() if "with_accelerate.py" in line and "--against" in line)
    ran = audit("--strict", *shlex.split(command)[3:], status=3)
    (cell,) = ran.cells
    assert causes(cell) == ["update_differs", "lr_schedule"] and not (tmp_path / "out").exists()
    (other,) = ran.results["references"]
    assert (other["id"], other["config"]["script"]) == (cell["reference"], "with_trainer.py")
    differing = [line for line in cell["side_by_side"] if line["answer"] == "differs"]
    assert [line["name"] for line in differing] == ["clip", "learning rate"]
    for line in differing:
        for shown in (ran.done.stdout, (ran.folder / "summary.md").read_text().replace("\\", ""), page):
            assert line["site"] in shown and line["other_site"] in shown


def environment_with_only_torch(folder):
    """A Python that has this one's libraries, less sweepgrad and what only sweepgrad needs, and one of its own."""
    venv.create(folder, symlinks=True)
    (own,) = folder.glob("lib/*/site-packages")
    for path in Path(site.getsitepackages()[0]).iterdir():
        if not (path.name.startswith(NOT_THERE) or "sweepgrad" in path.name or path.suffix == ".pth"):
            (own / path.name).symlink_to(path)
    (own / "only_there.py").write_text("DECAY = 0.5")
    assert subprocess.run(
        [folder / "bin" / "python", "-c", "import sweepgrad"], cwd=folder, capture_output=True, check=False
    ).returncode


@pytest.mark.thorough
def test_the_other_command_runs_on_its_own_python_in_its_own_folder(audit, tmp_path):
    environment_with_only_torch(tmp_path / "env")
    _, new = pairs.write("ported", tmp_path)
    (before := tmp_path / "last year").mkdir()
    source = (
        (tmp_path / "old.py")
        .read_text()
        .replace("1e-3", "only_there.DECAY")
        .replace("0.25", "float(open('clip').read())")
    )
    (before / "new.py").write_text(f"import only_there; open('mine', 'w').write('changed')\n{source}")
    for name, text in {"clip": "0.25", "mine": "mine"}.items():
        (before / name).write_text(text)
    (cell,) = audit("--against", "cd 'last year' && ../env/bin/python new.py", *shlex.split(new)).cells
    (line,) = [line for line in cell["side_by_side"] if line["answer"] == "differs"]
    assert (line["name"], line["value"], line["other_value"]) == ("weight_decay", "0.001", "0.5")
    assert line["other_site"].startswith("last year/new.py:") and "1e-3" in cell["causes"][0]["lines"][0]["text"]
    assert (before / "mine").read_text() == "mine"


@pytest.mark.parametrize(
    ("other", "says"),
    [
        ("", "give the command to compare with"),
        ("python missing.py", "against=missing.py is not valid: there is no file"),
        ("python 'old.py", "against= cannot be split into words"),
        ("torchrun --nproc 2", "against: torchrun was given no script"),
        ("cd nowhere && python old.py", "There is no folder"),
        ("nowhere/bin/python old.py", "cannot be run"),
        ("bare/bin/python old.py", "has no torch. It needs at least python 3.11, torch 2.6"),
    ],
)
def test_a_bad_second_command_is_refused_before_anything_runs(other, says, audit, tmp_path):
    _, new = pairs.write("ported", tmp_path)
    venv.create(tmp_path / "bare", symlinks=True)
    done = audit("--against", other, *shlex.split(new), status=2).done
    assert says in done.stderr and "Traceback" not in done.stderr and not (tmp_path / "sweep").exists()


def test_another_command_that_fails_is_quoted(audit, tmp_path):
    _, new = pairs.write("ported", tmp_path)
    (tmp_path / "old.py").write_text("raise ValueError('no data')")
    (cell,) = audit("--strict", "--against", "python old.py", *shlex.split(new), status=3).cells
    assert cell["verdict"] == "inconclusive" and "ValueError: no data" in cell["reason"]


def test_from_python_each_layout_of_a_sweep_is_held_against_it(tmp_path, monkeypatch):
    pairs.write("other_layouts", tmp_path)
    monkeypatch.chdir(tmp_path)
    layouts = {"world_size": [1, 2], "accum_steps": 2, "effective_batch": 12}
    found = api.run(
        script="new.py {micro_batch} {accum_steps}",
        against="torchrun --nproc_per_node 1 old.py 12 1",
        **layouts,
        dir="out",
        wandb={"mode": "disabled"},
        strict=True,
    )
    assert len(found.references) == 1 and ["out.bias", "out.bias"] in found.cells[0].matched
    assert {line.answer for cell in found.cells for line in cell.side_by_side} == {"agrees"}


def test_two_scripts_side_by_side_get_the_command_that_compares_them(tmp_path):
    pairs.write("adam_for_adamw", tmp_path)
    keys = ["world_size=2", "effective_batch=12", "steps=3"]
    scripts = [f'"{name}.py {{micro_batch}} {{accum_steps}}"' for name in ("old", "new")]
    both = sweep(tmp_path / "both", f"script={','.join(scripts)}", *keys)
    alone = sweep(tmp_path / "alone", f"script={scripts[0]}", *keys)
    command = (
        "sweepgrad audit --against 'torchrun --nproc_per_node 2 old.py 6 1' torchrun --nproc_per_node 2 new.py 6 1"
    )
    compared = sweepgrad("compare", alone.folder, both.folder).stdout
    for shown in (both.done.stdout, compared, (both.folder / "summary.md").read_text()):
        assert "against its own twin" in " ".join(shown.split()) and command in " ".join(shown.split())
    assert "own twin" not in alone.done.stdout
