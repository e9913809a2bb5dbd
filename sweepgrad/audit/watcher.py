"""Run a user's script, unmodified, with the recorder and the observers watching."""

import atexit
import gc
import os
import random
import runpy
import sys
import weakref
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO, Any, NoReturn

import numpy as np
import torch
import torch.distributed as dist

from sweepgrad import ledger
from sweepgrad.audit import quiet as quiet_run
from sweepgrad.audit.observers import graph, hooks, limits, printing
from sweepgrad.audit.observers.forwards import CLOSE_LOOK, Forwards
from sweepgrad.audit.observers.loaders import Loaders
from sweepgrad.audit.observers.losses import Losses
from sweepgrad.errors import TaskError
from sweepgrad.ledger import Backward, Fact, Printed, Row
from sweepgrad.recorder import wiring
from sweepgrad.recorder.patching import user_site, wrap
from sweepgrad.recorder.recorder import Recorder
from sweepgrad.runtime import imports, randomness
from sweepgrad.runtime.batches import tensors

Call = Callable[..., Any]
MOST_BACKWARDS = 4096  # without a step, before the script is taken never to step


class Stop(BaseException):
    """Unwinds the script, past its `except Exception`."""


class Watcher:
    """Installs the observers, runs the script, and writes what they report to the rank's ledger.

    It patches torch for good, so a process can have only one.
    """

    def __init__(self, file: IO[str], steps: int, watch: str | None, quiet: bool, beat: Callable[..., None]) -> None:
        self.file, self.steps, self.watch, self.beat = file, steps, watch, beat
        self.quiet = quiet_run.Quiet() if quiet else None
        self.recorder = Recorder(self._on_row, self._on_backward, self._on_gradient)
        self.limits = limits.Limits(self._give_up, partial(self._fact, "unjudgeable"))
        self.losses = Losses(self.recorder)
        self.loaders = Loaders(self._write, self._fact, self._on_fetch)
        self.forwards = Forwards(self.recorder, self.loaders, self._fact, self._on_forward)
        self._optimizers: list[weakref.ref[torch.optim.Optimizer]] = []
        self._facts: set[tuple[str, str]] = set()
        self._roots: list[torch.Tensor] = []
        self._squares: set[int] = set()
        self._row: Row | None = None  # not yet written: the optimizer may still call an inner optimizer's step
        self._pid = os.getpid()
        wrap(torch.optim.Optimizer, "__init__", self._new_optimizer)
        wrap(torch.optim.lr_scheduler.ReduceLROnPlateau, "step", partial(self._noting, "schedule_follows_a_metric"))
        wrap(torch.optim.lr_scheduler.LRScheduler, "step", partial(self._noting, "scheduler_step"))
        hooks.watch(lambda: self.recorder.step < CLOSE_LOOK, partial(self._fact, "hook_clips", True))
        wiring.install()
        if watch:
            self._fact("watch", watch)
        if not quiet:  # A forked process would repeat its parent's numbers, and its siblings'.
            torch.default_generator.seed()
            np.random.seed()
            random.seed()
        self._random_state = randomness.state()
        self._state_at_rest: tuple[int, int] | None = None  # the RNGs at the last batch, backward or eval forward

    def run(self, command: list[str], own_files: list[Path]) -> None:
        """Raises what the script raised, or TaskError if it never stepped."""
        atexit._clear()  # The exit handlers that came with the fork are not the script's.
        tees = [printing.Tee(stream, self._on_line) for stream in (sys.stdout, sys.stderr)] if self.watch else []
        if tees:
            sys.stdout, sys.stderr = tees
        with self.recorder:
            try:
                _run_as_main(command, own_files)
                self._fact("ended")
            except Stop:
                pass
            except SystemExit as exit:
                if exit.code not in (0, None):
                    raise TaskError(f"The script exited with {exit.code!r}.") from None
                self._fact("ended")
            except Exception:
                # Under join(), a rank that ran out of data fails when the others reach `steps` and stop.
                if (self.recorder.step or not self.limits.started_python) and not self.limits.joined_early:
                    raise
            for tee in tees:
                tee.end_line()
        self._conclude()
        atexit._run_exitfuncs()
        gc.collect()  # Closes the files that the script left open.

    def _conclude(self) -> None:
        if self._row:
            self._write(self._row)
        left_over = _backwards(self.recorder)
        if ("ended", "True") in self._facts and left_over:
            self._fact("left_over", left_over)
        if self.recorder.step or any(name == "unjudgeable" for name, _ in self._facts):
            return
        if self.limits.started_python and not left_over:
            return self._fact("unjudgeable", limits.SPAWNS)
        raise TaskError(_never_stepped(left_over))

    def _write(self, entry: Any) -> None:
        if os.getpid() == self._pid:  # not from a forked worker
            self.file.write(ledger.encode(entry) + "\n")

    def _fact(self, name: str, value: Any = True, site: str | None = None) -> None:
        if (name, repr(value)) not in self._facts:
            self._facts.add((name, repr(value)))
            self._write(Fact(name, value, site or user_site()))

    def _give_up(self, reason: str) -> NoReturn:
        self._fact("unjudgeable", reason)
        raise Stop

    def _new_optimizer(self, original: Call, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        wiring.watch_inherited_step(type(optimizer))
        self._optimizers = [ref for ref in self._optimizers if ref()] + [weakref.ref(optimizer)]
        self.limits.check_parameters([p for group in optimizer.param_groups for p in group["params"]])
        if self.quiet:
            self.quiet.meet(optimizer)

    def _noting(self, name: str, original: Call, *args: Any, **kwargs: Any) -> Any:
        if self.recorder.sketcher:  # A scheduler also steps once when it is built.
            self._fact(name)
        return original(*args, **kwargs)

    def _on_fetch(self) -> None:
        self._random_state = self._state_at_rest = randomness.state()
        if self.quiet and self._optimizers:
            self.quiet.begin()

    def _on_forward(self, training: bool) -> None:
        self.beat()
        if self.watch and not training:
            before, self._state_at_rest = self._state_at_rest, randomness.state()
            if before and before != self._state_at_rest:
                self._fact("random_evaluation", "torch" if before[1] == self._state_at_rest[1] else "outside")
        if self.quiet and self._optimizers:
            self.quiet.begin()

    def _on_backward(self, roots: Any) -> None:
        if os.getpid() != self._pid:
            return
        # Stopping here, and not at the step, lets the script first print what follows its last update.
        if self.recorder.step >= self.steps:
            raise Stop
        if (backwards := _backwards(self.recorder)) > MOST_BACKWARDS:
            raise TaskError(_never_stepped(backwards))
        if backwards == 0:
            self._meet_the_model()
        self._roots = tensors(roots)
        if self.recorder.step < CLOSE_LOOK:
            self._look_closely()

    def _look_closely(self) -> None:
        """The checks that are too slow for every update: the autograd graph, and whether random numbers were drawn."""
        self._squares = graph.square_sides(self._roots)
        if part := graph.hand_written_part(self._roots):
            self._fact("hand_written", part)
        now, past_setup = randomness.state(), self.recorder.step or _backwards(self.recorder)
        if past_setup and now != self._random_state:
            self._fact("random")
        if (past_setup and now[1] != self._random_state[1]) or (self.quiet and self.quiet.still.escaped):
            self._fact("random_outside_torch")

    def _meet_the_model(self) -> None:
        """Finds the parameters to record. It runs before each update, as a script may add some to its optimizer."""
        optimizers = [optimizer for ref in self._optimizers if (optimizer := ref())]
        parameters = {id(p): p for o in optimizers for group in o.param_groups for p in group["params"]}
        if not parameters or list(parameters) == list(map(id, self.recorder.parameters)):
            return
        if self.recorder.sketcher is None:
            self._fact("shapes", zlib.crc32(repr([tuple(p.shape) for p in parameters.values()]).encode()))
            self._fact("device", next(iter(parameters.values())).device.type)
            self._fact("group", dist.get_world_size() if dist.is_initialized() else 0)
        self.limits.check_parameters(list(parameters.values()))
        self.recorder.watch(list(parameters.values()))

    def _on_gradient(self, event: Backward) -> None:
        self.losses.name_terms(event)
        event.pieces = self.forwards.pieces(self._squares)
        if len(self._roots) == 1 and self._roots[0].numel() == 1:
            event.loss = float(self._roots[0].detach()) / event.scale
        self._roots, self._squares = [], set()
        if self.recorder.step < CLOSE_LOOK or self.watch:
            self._random_state = self._state_at_rest = randomness.state()

    def _on_row(self, row: Row, optimizer: torch.optim.Optimizer) -> None:
        if os.getpid() != self._pid:
            return
        self.limits.check_optimizer(optimizer)
        if isinstance(optimizer, torch.optim.LBFGS):
            self._give_up(
                "L-BFGS takes several gradients for one update. Audit the loop with SGD or Adam in its place."
            )
        if self._row is None:
            plain = [
                {k: v for k, v in g.items() if isinstance(v, float | tuple) and "lr" not in k}
                for g in optimizer.param_groups
            ]
            self._fact("optimizer", f"{type(optimizer).__name__} {plain}")
        held = [p.grad for p in self.recorder.parameters if p.grad is not None and not p.grad.is_sparse]
        scale = getattr(optimizer, "grad_scale", None)
        row.norm = float(torch.nn.utils.get_total_norm(held)) / (1.0 if scale is None else float(scale))
        if self._row and self._row.step < row.step:
            self._write(self._row)
        self._row = row
        self.beat(step=row.step)
        if self.quiet:
            self.quiet.hold_weights(optimizer)

    def _on_line(self, line: str) -> None:
        for value, resolution in printing.numbers(self.watch or "", line):
            weights = self.recorder.weights() if self.recorder.sketcher and not self.recorder.in_backward else None
            self._write(Printed(self.recorder.step, value, resolution, weights, user_site()))


def _backwards(recorder: Recorder) -> int:
    """Since the last step."""
    return sum(isinstance(event, Backward) for event in recorder.events)


def _never_stepped(backwards: int) -> str:
    return f"The script never stepped a torch.optim.Optimizer, in {backwards} backwards: there is no update to judge."


def _run_as_main(command: list[str], own_files: list[Path]) -> None:
    """As `python COMMAND` would."""
    if command[0] == "-m":
        sys.argv = command[1:]
        imports.put_first(os.getcwd(), own_files)
        runpy.run_module(command[1], run_name="__main__", alter_sys=True)
    else:
        path = Path(os.path.expanduser(command[0]))
        sys.argv = list(command)
        imports.put_first(str(path.resolve().parent), own_files)
        runpy.run_path(str(path.absolute()), run_name="__main__")
