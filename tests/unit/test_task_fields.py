"""Streams, schedulers, terms and metrics of a task, in this process."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch.optim import lr_scheduler

from sweepgrad import Task
from sweepgrad.errors import TaskError
from sweepgrad.folder import fit, history
from sweepgrad.folder.store import CellFolder
from sweepgrad.runtime.group import Group
from sweepgrad.runtime.meeting import RankInfo
from sweepgrad.runtime.terms import counted
from sweepgrad.spec.cell import Cell
from sweepgrad.training import sources
from sweepgrad.training.data import Feed
from sweepgrad.training.evaluation import Evaluator
from sweepgrad.training.means import no_means
from sweepgrad.training.optimizing import Schedule, build_optimizer, highest, ignores_lr
from sweepgrad.training.preflight import Preflight
from sweepgrad.training.replica import Objective


class Streamed(torch.utils.data.IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return iter(self.make())


def test_a_streams_random_numbers_depend_on_neither_the_batch_nor_other_draws():
    def read(batch, meddle):
        noisy = Streamed(lambda: (random.random() + torch.rand(()).item() for _ in range(12)))
        stream, examples = sources.StreamSource(noisy, 0, batch, lambda: None), []
        for step in range(1, 24 // batch + 1):
            examples += stream.update(step)[0]
            meddle()
        return examples

    plain = read(4, lambda: None)
    assert plain == read(6, lambda: (random.seed(1), torch.manual_seed(1))) and len(set(plain)) == 24


def test_a_stream_that_cannot_start_again_or_does_not_end_is_refused(monkeypatch):
    once = iter(range(3))
    with pytest.raises(TaskError, match="no example in epoch 2"):
        sources.StreamSource(Streamed(lambda: once), 0, 2, lambda: None).update(3)
    monkeypatch.setattr(sources, "MOST_COUNTED", 1000)
    with pytest.raises(TaskError, match="or no end"):
        evaluator(eval=Streamed(itertools.count)).reported()


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.1)


def hiding(make):
    def optimizer(model):
        make(own := adam(model))
        return own

    return optimizer


def rates(cell, **fields):
    task = Task(None, [], None, **fields)
    optimizer, _ = build_optimizer(task, torch.nn.Linear(1, 1), cell)
    schedule, found = Schedule(task, optimizer, cell, 4), []
    for step in range(1, 5):
        with schedule.update(step):
            found.append(highest(optimizer, "lr"))
    return found


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (
            {"optimizer": hiding(lambda own: lr_scheduler.LambdaLR(own, lambda done: done / 9))},
            "stay at 0. .*scheduler=",
        ),
        ({"optimizer": hiding(lambda own: lr_scheduler.StepLR(own, 2))}, "stay at 0.1. .*scheduler="),
        ({"optimizer": lambda model: (adam(model), None)}, "returned tuple. .*scheduler="),
        ({"scheduler": lambda own, steps: lr_scheduler.ReduceLROnPlateau(own)}, "not by a metric"),
        ({"scheduler": lambda own, steps: lr_scheduler.StepLR(adam(torch.nn.Linear(1, 1)), 2)}, "another optimizer"),
    ],
)
def test_a_scheduler_that_would_not_act_is_refused(fields, words):
    with pytest.raises(TaskError, match=words):
        rates(Cell(), **fields)


def test_the_keys_act_on_a_tasks_own_scheduler():
    def halving(optimizer, steps):
        return lr_scheduler.ExponentialLR(optimizer, 0.5)

    def one_cycle(optimizer, steps):
        return lr_scheduler.OneCycleLR(optimizer, 0.3, total_steps=steps)

    assert rates(Cell(lr=8), scheduler=halving) == [8, 4, 2, 1]
    assert rates(Cell(lr=8, warmup_steps=2), scheduler=halving) == [4, 4, 2, 1]
    assert rates(Cell(lr=8, schedule="linear"), scheduler=halving) == [8, 6, 4, 2]
    tasks = (Task(None, [], None, scheduler=scheduler) for scheduler in (halving, one_cycle))
    assert [ignores_lr(task, torch.nn.Linear(1, 1), Cell(lr=8), 20) for task in tasks] == [False, True]


def test_a_term_without_a_count_is_named():
    with pytest.raises(TaskError, match=r"the term b, and Task\.count has counts for a, c"):
        counted({"a": torch.ones(()), "b": torch.ones(())}, {"a": 1.0, "c": 1.0})


def evaluator(weights=(1.0, 1.0), **fields):
    torch.manual_seed(0)
    model, weight = torch.nn.Linear(3, 2), torch.tensor(weights)
    held_out = sorted(((x, (x[0] > 0.4).long()) for x in torch.randn(150, 3)), key=lambda example: example[1])
    fields = {"eval": held_out, "count": lambda batch: weight[batch[1]].sum()} | fields
    task = Task(None, [], lambda model, batch: F.cross_entropy(model(batch[0]), batch[1], weight), **fields)
    preflight = Preflight(*[False] * 6, {}, [])
    return Evaluator(Objective(task, model, torch.device("cpu")), Cell(effective_batch=16), 0, preflight, lambda: None)


def metrics(model, batch):
    out, y = model(batch[0]), batch[1]
    hits = out.argmax(1) == y
    return {
        "accuracy": hits.float().mean(),
        "sampled": (out.softmax(1).multinomial(1)[:, 0] == y).float().mean(),
        "hits": hits.sum(),
        "recall": hits[y == 1].float().mean(),
        "perplexity": F.cross_entropy(out, y).exp(),
    }


def test_only_metrics_that_are_no_means_are_pointed_out():
    found = {one["name"]: one["over_examples"] for one in no_means(evaluator(metrics=metrics))}
    assert found == {"hits": False, "recall": False, "perplexity": False}
    weighted = {one["name"]: one["over_examples"] for one in no_means(evaluator((1.0, 9.0), metrics=metrics))}
    assert weighted["accuracy"] and not weighted["hits"]


def test_rows_that_cannot_be_joined_are_refused_and_a_diverged_model_scores_nan():
    def score(out):
        if out.isnan().any():
            raise ValueError("Input contains NaN.")
        return {"rows": len(out)}

    with pytest.raises(TaskError, match=r"shapes \[\[16\]\] for one batch and \[\[6\]\]"):
        evaluator(predict=lambda model, batch: batch[0] @ batch[0].T, score=score).reported()
    diverging = evaluator(predict=lambda model, batch: model(batch[0]), score=score)
    assert diverging.reported()["rows"] == 150
    diverging.objective.model.bias.data.fill_(torch.nan)
    assert diverging.reported()["rows"] == pytest.approx(torch.nan, nan_ok=True)


def test_a_reference_that_fails_at_any_size_is_given_up(tmp_path):
    folder, tried = CellFolder(tmp_path), []
    history.write(folder.history_file, [{"step": 56}])
    while fit.split_further(folder, 512, killed=False):
        found = fit.Fit.read(folder)
        tried.append((found.step, found.fails + 1))
        fit.Fit(**vars(found) | {"fits": found.fails + 1}).write(folder)
    assert tried == [(57, 2), (1, 3), (1, 6), (1, 12)]


def test_a_score_that_remembers_or_takes_a_name_twice_is_refused():
    seen = []

    def running_mean(out):
        seen.append(out)
        return {"mean": torch.cat(seen).mean()}

    for score, words in ((running_mean, "remembers earlier calls"), (lambda out: {"loss": 1}, "returned loss")):
        with pytest.raises(TaskError, match=words):
            evaluator(predict=lambda model, batch: model(batch[0]), score=score).reported()


def test_what_goes_wrong_in_a_worker_is_raised_in_plain_form():
    def feed(collate):
        group = Group(RankInfo(0, 1, 0, 1, 1, 1), torch.device("cpu"), None, {})
        task = Task(None, Streamed(lambda: range(9)), None, collate=collate)
        return Feed(task, Cell(effective_batch=2, num_workers=1), group, lambda: None)

    with pytest.raises(ZeroDivisionError, match=r"^division by zero$"):
        feed(lambda examples: torch.tensor(1 / (examples[-1] - 3))).look_ahead(2)
    with pytest.raises(TaskError, match="must be pickled"):
        feed(lambda examples: examples if examples[0] else lambda: None).update(1)
