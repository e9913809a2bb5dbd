"""Run a user's script, unmodified, with the recorder and the observers watching."""

import atexit
import gc
import os
import random
import runpy
import sys
import traceback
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
from sweepgrad.audit.observers import graph, habits, hooks, limits, printing
from sweepgrad.audit.observers.forwards import CLOSE_LOOK, Forwards
from sweepgrad.audit.observers.loaders import Loaders
from sweepgrad.audit.observers.losses import Losses
from sweepgrad.audit.replay.replayer import Replayer
from sweepgrad.audit.replay.tape import Tape
from sweepgrad.errors import TaskError
from sweepgrad.ledger import Backward, Fact, Parameters, Printed, Replay, Row, Seen
from sweepgrad.recorder import wiring
from sweepgrad.recorder.movement import Mover
from sweepgrad.recorder.patching import LINES, user_site, wrap
from sweepgrad.recorder.recorder import Recorder
from sweepgrad.recorder.sketch import EACH, Sketcher, SketchOfEach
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

    def __init__(self, file: IO[str], steps: int, watch: str | None, beat: Callable[..., None]) -> None:
        self.file, self.steps, self.watch, self.beat = file, steps, watch, beat
        self.recorder = Recorder(self._on_row, self._on_backward, self._on_gradient)
        self.limits = limits.Limits(self.give_up, partial(self.fact, Seen.UNJUDGEABLE))
        self.losses = Losses(self.recorder)
        self.loaders = Loaders(self._write, self._on_fetch)
        self.forwards = Forwards(self.recorder, self.loaders, self.fact, self._on_forward)
        self.replayer: Replayer | None = None
        self._mover = Mover([])
        self._optimizers: list[weakref.ref[torch.optim.Optimizer]] = []
        self._built_at: dict[int, str | None] = {}  # by each optimizer's id
        self._facts: set[tuple[str, str]] = set()
        self._roots: list[torch.Tensor] = []
        self._row: Row | None = None  # not yet written: the optimizer may still call an inner optimizer's step
        self._pid = os.getpid()
        wrap(torch.optim.Optimizer, "__init__", self._new_optimizer)
        hooks.watch(lambda: self.recorder.step < CLOSE_LOOK, partial(self.fact, Seen.HOOK_CLIPS, True))
        self.habits = habits.Habits(self.recorder, self.fact)
        wiring.install()
        if watch:
            self.fact(Seen.WATCH, watch)
        torch.default_generator.seed()  # A forked process would repeat its parent's numbers, and its siblings'.
        np.random.seed()
        random.seed()
        self._state_at_rest: tuple[int, int] | None = None  # the RNGs at the last batch, backward or eval forward

    def make_it_a_replay(self, order: Replay, tape: Tape) -> None:
        observers = (self.recorder, self.loaders, self.forwards)
        self.replayer = Replayer(order, tape, observers, self._parameters, self._write, self.fact)

    def run(
        self, command: list[str], own_files: list[Path], excuse: Callable[[Exception], str | None] = lambda error: None
    ) -> None:
        """Raises what the script raised, or TaskError if it never stepped.

        `excuse` says why an error is not the script's fault, if it is not. The cell is then inconclusive.
        """
        atexit._clear()  # The exit handlers that came with the fork are not the script's.
        tees = [printing.Tee(stream, self._on_line) for stream in (sys.stdout, sys.stderr)] if self.watch else []
        if tees:
            sys.stdout, sys.stderr = tees
        with self.recorder:
            try:
                _run_as_main(command, own_files)
                self.fact(Seen.ENDED)
            except Stop:
                pass
            except SystemExit as exit:
                if exit.code not in (0, None):
                    raise TaskError(f"The script exited with {exit.code!r}.") from None
                self.fact(Seen.ENDED)
            except Exception as error:
                if reason := excuse(error):
                    traceback.print_exception(error)
                    self.fact(Seen.UNJUDGEABLE, reason)
                # Under join(), a rank that ran out of data fails when the others reach `steps` and stop.
                elif (self.recorder.step or not self.limits.started_python) and not self.limits.joined_early:
                    raise
            for tee in tees:
                tee.end_line()
        self._conclude()
        atexit._run_exitfuncs()
        gc.collect()  # Closes the files that the script left open.

    def _conclude(self) -> None:
        self._write_row()
        self.habits.conclude()
        left_over = _backwards(self.recorder)
        if (Seen.ENDED, "True") in self._facts and left_over:
            self.fact(Seen.LEFT_OVER, left_over)
        names, parameters = self.forwards.names(), self.recorder.parameters
        self._write(self._mover.result(names))
        if self.replayer:
            named = [names.get(id(p), f"parameter {n} of shape {list(p.shape)}") for n, p in enumerate(parameters)]
            self._write(Parameters(named, [p.numel() for p in parameters], EACH))
        for line in list(LINES.items()):
            self._write(Fact(Seen.LINE, line))
        if self.recorder.step or any(name == Seen.UNJUDGEABLE for name, _ in self._facts):
            return
        if self.limits.started_python and not left_over:
            return self.fact(Seen.UNJUDGEABLE, limits.SPAWNS)
        raise TaskError(_never_stepped(left_over))

    def _write(self, entry: Any) -> None:
        if os.getpid() == self._pid:  # not from a forked worker
            self.file.write(ledger.encode(entry) + "\n")

    def _write_row(self) -> None:
        if self._row and (self.replayer is None or self.replayer.is_read(self._row.step)):
            self._write(self._row)

    def fact(self, name: Seen, value: Any = True, site: str | None = None, each_site: bool = False) -> None:
        """Each value is written once, or once for `each_site`."""
        key = repr((value, user_site()) if each_site else value)
        if (name, key) not in self._facts:
            self._facts.add((name, key))
            self._write(Fact(name, value, site or user_site()))

    def give_up(self, reason: str) -> NoReturn:
        self.fact(Seen.UNJUDGEABLE, reason)
        raise Stop

    def _new_optimizer(self, original: Call, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        wiring.watch_inherited_step(type(optimizer))
        self._optimizers = [ref for ref in self._optimizers if ref()] + [weakref.ref(optimizer)]
        self.limits.check_parameters([p for group in optimizer.param_groups for p in group["params"]])
        self._built_at[id(optimizer)] = user_site()
        if self.replayer:
            self.replayer.new_optimizer()

    def _parameters(self) -> list[torch.Tensor]:
        optimizers = [optimizer for ref in self._optimizers if (optimizer := ref())]
        return list({id(p): p for o in optimizers for group in o.param_groups for p in group["params"]}.values())

    def _on_fetch(self) -> None:
        if self.watch:
            self._state_at_rest = randomness.state()

    def _on_forward(self, training: bool) -> None:
        self.beat()
        if self.watch and not training and not self.replayer:
            before, self._state_at_rest = self._state_at_rest, randomness.state()
            if before and before != self._state_at_rest:
                self.fact(Seen.RANDOM_EVALUATION, "torch" if before[1] == self._state_at_rest[1] else "outside")

    def _on_backward(self, roots: Any) -> None:
        if os.getpid() != self._pid:
            return
        # Stopping here, and not at the step, lets the script first print what follows its last update.
        if self.recorder.step >= self.steps:
            raise Stop
        if (backwards := _backwards(self.recorder)) > MOST_BACKWARDS:
            raise TaskError(_never_stepped(backwards))
        self._roots = tensors(roots)
        if backwards == 0:
            self._meet_the_model()
        if backwards == 0 and self.recorder.step < CLOSE_LOOK:
            self._look_at_the_graph(self.recorder.step + 1)
        if self.replayer:
            self.replayer.before_backward()

    def _look_at_the_graph(self, step: int) -> None:
        if precision := graph.precision(self._roots):
            self.fact(Seen.PRECISION, precision)
        stepped = {id(parameter) for parameter in self.recorder.parameters}
        stale = stepped.intersection(map(id, graph.stale_casts(self._roots, step)))
        if step > 1:
            names = self.forwards.names() if stale else {}
            self.fact(Seen.STALE_CASTS, sorted(names.get(key, "a parameter") for key in stale))

    def _meet_the_model(self) -> None:
        """Finds the parameters to record. It runs before each update, as a script may add some to its optimizer."""
        parameters = self._parameters()
        if not parameters or list(map(id, parameters)) == list(map(id, self.recorder.parameters)):
            return
        self.limits.check_parameters(parameters)
        if self.recorder.sketcher is None:
            self.fact(Seen.SHAPES, zlib.crc32(repr([tuple(p.shape) for p in parameters]).encode()))
            self.fact(Seen.DEVICE, parameters[0].device.type)
            self.fact(Seen.GROUP, dist.get_world_size() if dist.is_initialized() else 0)
            self._mover = Mover(parameters)
        self.recorder.watch(parameters, (SketchOfEach if self.replayer else Sketcher)(parameters))

    def _on_gradient(self, event: Backward) -> None:
        self.losses.name_terms(event)
        event.outline = None if _backwards(self.recorder) else graph.outline(self._roots)
        event.pieces = self.forwards.pieces()
        if len(self._roots) == 1 and self._roots[0].numel() == 1:
            event.loss = float(self._roots[0].detach()) / event.scale
        self._roots = []
        self._on_fetch()
        if self.replayer:
            self.replayer.after_backward()

    def _on_row(self, row: Row, optimizer: torch.optim.Optimizer) -> None:
        if os.getpid() != self._pid:
            return
        self.limits.check_optimizer(optimizer)
        if isinstance(optimizer, torch.optim.LBFGS):
            self.give_up("L-BFGS takes several gradients for one update. Audit the loop with SGD or Adam in its place.")
        if self._row is None:
            plain = [
                {k: v for k, v in g.items() if isinstance(v, float | tuple) and "lr" not in k}
                for g in optimizer.param_groups
            ]
            self.fact(Seen.OPTIMIZER, f"{type(optimizer).__name__} {plain}", self._built_at.get(id(optimizer)))
        held = [p.grad for p in self.recorder.parameters if p.grad is not None and not p.grad.is_sparse]
        scale = getattr(optimizer, "grad_scale", None)
        row.norm = float(torch.nn.utils.get_total_norm(held)) / (1.0 if scale is None else float(scale))
        if self._row and self._row.step < row.step:
            self._write_row()
        self._row = row
        self.beat(step=row.step)
        if not row.skipped:
            self._mover.before_step(optimizer)
        if self.replayer:
            self.replayer.before_step(row, optimizer)
        self.loaders.taken = []

    def _on_line(self, line: str) -> None:
        for value, resolution in printing.numbers(self.watch or "", line):
            parameters = self.recorder.parameters
            weights = Sketcher(parameters)(parameters) if parameters and not self.recorder.in_backward else None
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
