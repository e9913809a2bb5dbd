"""A task with named loss terms, a scheduler and a whole-set metric. Its examples come by index or from a stream."""

import random
import tempfile
import time

import torch
import torch.nn.functional as F
from counting_net import examples

from sweepgrad import Task

STREAMED = []


def net():
    return torch.nn.Sequential(torch.nn.Linear(6, 16), torch.nn.Tanh(), torch.nn.Linear(16, 6))


class Stream(torch.utils.data.IterableDataset):
    """It shuffles by its epoch, and in a worker by that too."""

    def __init__(self, examples):
        self.examples, self.epoch = examples, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        return iter(
            random.Random(self.epoch + (worker.seed if worker else 0)).sample(self.examples, len(self.examples))
        )


class OnDisk:
    """It opens its file at the first example, and is slow between the seek and the read."""

    def __init__(self, examples):
        self.examples, self.file = examples, None
        self.stored = tempfile.NamedTemporaryFile(buffering=0)  # noqa: SIM115
        self.stored.write(bytes(range(len(examples))))

    def __len__(self):
        return len(self.examples)

    def __getitem__(self, index):
        self.file = self.file or open(self.stored.name, "rb", buffering=0)  # noqa: SIM115
        self.file.seek(index)
        time.sleep(0.004)
        return self.examples[self.file.read(1)[0]]


def loss(model, batch):
    out, y = model(batch[0]), batch[1]
    return {"class": F.cross_entropy(out, y), "size": 0.1 * out[y == 0].square().mean()}


def count(batch):
    return {"class": len(batch[1]), "size": (batch[1] == 0).sum()}


def optimizer(model):
    matrices, rest = ([p for p in model.parameters() if (p.dim() > 1) == decays] for decays in (True, False))
    return torch.optim.AdamW([{"params": matrices}, {"params": rest, "weight_decay": 0.0}], lr=1.0)


def scheduler(optimizer, steps):
    return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)


def score(out, y):
    return {"median": out.gather(1, y[:, None]).median(), "rows": len(y)}


def task(data="stream"):
    assert not STREAMED, "A stream may keep state in its module, so the next cell needs a new process."
    STREAMED.extend([data] * (data == "stream"))
    kind = {"stream": Stream, "disk": OnDisk}[data]
    return Task(
        net,
        kind(examples(50)),
        loss,
        count,
        eval=(Stream if data == "stream" else list)(examples(37, seed=1)),
        optimizer=optimizer,
        scheduler=scheduler,
        predict=lambda model, batch: (model(batch[0]), batch[1]),
        score=score,
    )
