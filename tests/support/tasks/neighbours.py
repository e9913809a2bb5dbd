"""One training, under several names. The reference of `a_host` stays until the others have gone wrong beside it."""

import os
import signal
import time
from pathlib import Path

import torch
from counting_net import Net, examples

from sweepgrad import Task
from sweepgrad.spec import machine

BATCH = 12


def task(part):
    hosting, over, held = Path("hosting"), Path("over"), []

    def model():
        with open("starts", "a") as file:
            file.write(f"{part} {os.getpid()}\n")
        return Net()

    def loss(model, batch):
        model.seen += model.training
        if part == "a_host" and not (hosting.exists() or over.exists()):
            hosting.touch()
            held.append(b"x" * 2**27)
        if model.seen == 3 and model.training and hosting.exists():
            act(whole=len(batch[0]) == BATCH)
        return torch.nn.functional.cross_entropy(model(batch[0]), batch[1])

    def act(whole):
        if whole and part == "a_host":
            while not over.exists():
                time.sleep(0.05)
            hosting.unlink()
        if not whole and part == "raises":
            raise ValueError(f"its own mistake, beside {machine.free_memory_if_alone() - machine.free_memory()} bytes")
        if not whole and part in ("is_killed", "loses_its_lane"):
            os.kill(os.getpid() if part == "is_killed" else os.getppid(), signal.SIGKILL)
            time.sleep(60)
        if not whole and part == "takes_all_memory":
            Path(os.environ["HOG"]).write_text(str(os.getpid()))
            time.sleep(600)
        if whole and part == "whole_batch_lacks_memory":
            over.touch()
            raise MemoryError

    return Task(model, examples(64), loss)
