"""A small sweep that the W&B tests share, and the means to play it again without training."""

import dataclasses
import shutil
import subprocess

from driving import sweep

from sweepgrad.folder.store import Store

TASK = """
import pathlib
import time

import torch

from sweepgrad import Task


class Line(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 1)
        self.biases = set()


def wait_for_a_sample():
    deadline = time.monotonic() + 60
    while not any(pathlib.Path().glob("*/cells/*/system/*.jsonl")) and time.monotonic() < deadline:
        time.sleep(0.05)


def task(fragile=False, sampled=False):
    broken = fragile and not pathlib.Path(__file__).with_name("repaired").exists()
    generator = torch.Generator().manual_seed(0)
    file = pathlib.Path(__file__).with_name("factor.txt")
    factor = float(file.read_text()) if file.exists() else 1
    examples = [(x, x.sum() * factor) for x in torch.randn(128, 4, generator=generator)]

    def loss(model, batch):
        if sampled and model.training and len(model.biases) > 1:
            wait_for_a_sample()
        if broken and model.training and len(batch[0]) == 32 and len(model.biases) > 1:
            raise RuntimeError("this cell broke")
        return {"fit": torch.nn.functional.mse_loss(model(batch[0]).squeeze(1), batch[1])}

    def metrics(model, batch):
        model.biases.add(model.bias.item())  # The second evaluation, after step 2, adds a second.
        return {"miss": (model(batch[0]).squeeze(1) - batch[1]).abs().mean()}

    return Task(model=Line, train=examples, eval=examples[:16], loss=loss, metrics=metrics)
"""
GRID = ("steps=5", "eval_every=2", "accum_steps=2,100", "loss_norm=count,undivided")  # Two cells are skipped.
STEPS = [0, 1, 2, 3, 4, 5]


def small_sweep(parent, *overrides, grid=GRID, **options):
    (parent / "line.py").write_text(TASK)
    return sweep(parent / "it's a sweep", f"task={parent / 'line.py'}", *grid, *overrides, **options)


def git(folder, *arguments):
    own = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    return subprocess.check_output(["git", *own, "-C", folder, *arguments], text=True).strip()


def commit_all(folder):
    """Makes the repository if there is none, and returns the new commit."""
    git(folder, "init", "--quiet", "--initial-branch=main")
    git(folder, "add", "--all")
    git(folder, "commit", "--quiet", "--allow-empty", "--message=a commit")
    return git(folder, "rev-parse", "HEAD")


def copy_of(folder, target, mode):
    """A finished sweep that W&B knows nothing of, as if it had been started in this mode."""
    store = Store(shutil.copytree(folder, target))
    plan = store.plan()
    store.save_plan(dataclasses.replace(plan, wandb=plan.wandb | {"mode": mode}))
    return store


class Replay:
    """Takes a cell's files away, and puts them back as its ranks would write them."""

    def __init__(self, store, cell):
        self.folder = store.cell(cell)
        self.lines = self.folder.history_file.read_text().splitlines(keepends=True)
        self.record = self.folder.record_file.read_text()
        self.folder.record_file.unlink()
        self.folder.history_file.unlink()

    def reach(self, step):
        draft = self.folder.path / "draft"
        draft.write_text("".join(self.lines[: step + 1]))
        draft.replace(self.folder.history_file)

    def end(self):
        self.reach(len(self.lines))
        self.folder.record_file.write_text(self.record)


def holding(folder, secret):
    return [path for path in folder.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()]
