"""Run a user's script, unmodified, with the recorder and the observers watching."""

import os
import threading
import traceback
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any, NoReturn, Protocol

import numpy as np
import torch
import torch.distributed as dist

from sweepgrad import ledger
from sweepgrad.audit import running
from sweepgrad.audit.observers import (
    compiling,
    graph,
    habits,
    hooks,
    limits,
    order,
    parameters,
    printing,
    tensor_parallel,
)
from sweepgrad.audit.observers.by_hand import StepsByHand
from sweepgrad.audit.observers.forwards import CLOSE_LOOK, Forwards
from sweepgrad.audit.observers.limits import never_stepped
from sweepgrad.audit.observers.loaders import Loaders
from sweepgrad.audit.observers.losses import Losses
from sweepgrad.audit.observers.masters import Mastered
from sweepgrad.audit.observers.optimizers import Optimizers
from sweepgrad.audit.replay.kinds import steering_of
from sweepgrad.audit.replay.steering import Observers, Steering
from sweepgrad.audit.replay.tape import Tape
from sweepgrad.audit.running import Stop
from sweepgrad.errors import TaskError
from sweepgrad.folder.files import write_json
from sweepgrad.folder.round import Heartbeat
from sweepgrad.ledger import Backward, Fact, Parameters, Printed, Replay, Row, Seen, Sketch
from sweepgrad.measure import wiring
from sweepgrad.measure.movement import Mover
from sweepgrad.measure.patching import LINES, user_site
from sweepgrad.measure.recorder import Recorder
from sweepgrad.measure.sketch import EACH, Sketcher, SketchOfEach
from sweepgrad.measure.track import sketch_of_values
from sweepgrad.measure.weights import Weight
from sweepgrad.runtime import randomness
from sweepgrad.runtime.batches import tensors
from sweepgrad.runtime.shards import local

Call = Callable[..., Any]
MOST_BACKWARDS = 4096  # without a step, before the script is taken never to step
MOST_BY_HAND = 512  # likewise, if its weights change all the same


class Follower(Protocol):
    """The way in for a run that checks a resume."""

    def before_backward(self) -> None: ...

    def after_backward(self, event: Backward) -> None: ...

    def before_step(self, row: Row) -> None: ...


class Watcher:
    """Installs the observers, runs the script, and writes what they report to the rank's ledger.

    It patches torch for good, so a process can have only one.
    """

    def __init__(self, file: IO[str], steps: int, watch: list[str], heartbeat: Heartbeat) -> None:
        self.file, self.steps, self.watch, self.heartbeat = file, steps, watch, heartbeat
        self.device: torch.device | None = None  # of the model
        self.recorder = Recorder(self._on_row, self._on_backward, self._on_gradient, self._on_stepped)
        self.recorder.is_a_chunk = self._is_a_chunk
        self.limits = limits.Limits(self.give_up, partial(self.fact, Seen.UNJUDGEABLE))
        self.optimizers = Optimizers(self.recorder, self.give_up)
        self.losses = Losses(self.recorder)
        self.by_hand = StepsByHand(self.recorder, self.optimizers)
        self.loaders = Loaders(self.write, self._before_fetch, self._on_fetch)
        self.forwards = Forwards(self.recorder, self.loaders, self.fact, self._on_forward)
        self.replayer: Steering | None = None
        self.stopped = False  # by sweepgrad
        self.follower: Follower | None = None
        self._mover = Mover([])
        self._backwards = 0  # since the last step
        self._first_weights: list[Sketch] = []  # of each optimizer
        self._first_moments: dict[Weight, list[float]] = {}
        self._first_groups: list[list[int]] = []
        self._facts: set[tuple[str, str]] = set()
        self._roots: list[torch.Tensor] = []
        self._rows: dict[int, Row] = {}  # not yet written: an optimizer may still call an inner optimizer's step
        self._pid = os.getpid()
        compiling.watch(partial(self.fact, Seen.COMPILED))
        hooks.watch(lambda: self.recorder.step < CLOSE_LOOK, partial(self.fact, Seen.HOOK_CLIPS, True))
        tensor_parallel.watch_claims(lambda: not self.recorder.step and bool(self.optimizers.parameters()), self.fact)
        self.habits = habits.Habits(self.recorder, self.fact)
        wiring.install()
        for name in watch:
            self.fact(Seen.WATCH, name)
        self._state_at_rest: tuple[int, int] | None = None  # the RNGs at the last batch, backward or eval forward

    @property
    def ended(self) -> bool:
        return (Seen.ENDED, "True") in self._facts

    def make_it_a_replay(self, replay: Replay, tape: Tape) -> None:
        observers = Observers(self.recorder, self.loaders, self.forwards, self.optimizers, self.write, self.fact)
        self.replayer = steering_of(replay)(replay, tape, observers)

    def run(
        self, command: list[str], own_files: list[Path], excuse: Callable[[Exception], str | None] = lambda error: None
    ) -> None:
        """Raises what the script raised, or TaskError if it never stepped.

        `excuse` says why an error is not the script's fault, if it is not. The cell is then inconclusive.
        """
        with running.as_a_new_process(keeps_its_files=not (self.replayer or self.follower)):
            with self.recorder:
                try:
                    if running.to_its_end(command, own_files, self._on_line if self.watch else None):
                        self.fact(Seen.ENDED)
                except Exception as error:
                    if reason := excuse(error):
                        traceback.print_exception(error)
                        self.fact(Seen.UNJUDGEABLE, reason)
                    elif self._left_behind() or self._trains_elsewhere():
                        traceback.print_exception(error)
                    else:
                        raise
            self._conclude()

    def _trains_elsewhere(self) -> bool:
        """It has started another Python, and has itself neither stepped nor joined a process group."""
        return self.limits.started_python and not self.recorder.step and not dist.is_initialized()

    def _left_behind(self) -> bool:
        """A rank that does not step, or ran out of data under join(), fails when the others reach `steps` and stop."""
        done, stepped = map(self.heartbeat.round.read, ("done", "stepped"))
        return self.limits.joined_early or bool(self._backwards and not self._rows and done.keys() & stepped.keys())

    def _conclude(self) -> None:
        self.by_hand.look()
        if self.follower:  # It writes what it needs, and a resumed run may have no update left.
            return
        for row in self._rows.values():
            self._write_row(row)
        self.habits.conclude()
        if self.ended and self._backwards:
            self.fact(Seen.LEFT_OVER, self._backwards)
        last = self.loaders.training
        if last and last.epoch.dataset_size and not self.replayer and int(os.environ["WORLD_SIZE"]) > 1:
            self.fact(Seen.FIRST_EXAMPLES, order.first_examples(last.loader, last.epoch.dataset_size))
        names = self.forwards.names()
        self.write(self._mover.result(names))
        if self.replayer:
            for track in self.recorder.followed:
                named = [parameters.name_of(weight, place, names) for place, weight in enumerate(track.weights)]
                self.write(Parameters(named, [weight.size for weight in track.weights], EACH, track.number))
        else:
            model = parameters.describe(self._first_moments, self.recorder.tracks, self.forwards.named_parameters())
            self.write(replace(model, groups=self._first_groups, buffers=self.forwards.buffers()))
        for line in list(LINES.items()):
            self.write(Fact(Seen.LINE, line))
        if self.recorder.step or any(name == Seen.UNJUDGEABLE for name, _ in self._facts):
            return
        if self.limits.started_python and not self._backwards:
            return self.fact(Seen.UNJUDGEABLE, limits.SPAWNS)
        if not (self._backwards and self._first_weights and self.heartbeat.round.read("stepped")):
            if self._first_weights and self._weights_moved():
                return self.fact(Seen.UNJUDGEABLE, limits.IDLE_OPTIMIZER)
            raise TaskError(never_stepped(self._backwards))
        self.fact(Seen.NEVER_STEPPED, [self._backwards, self._weights_moved()])

    def _weights_moved(self) -> bool:
        now = (track.sketch("values") for track in self.recorder.tracks)
        return not all(map(np.array_equal, self._first_weights, now))

    def write(self, entry: Any) -> None:
        if os.getpid() == self._pid:  # not from a forked worker
            self.file.write(ledger.encode(entry) + "\n")

    def _write_row(self, row: Row) -> None:
        followed = self.recorder.focus in (None, row.optimizer)
        if followed and not self.follower and (self.replayer is None or self.replayer.is_read(row.step)):
            self.write(row)
            self.file.flush()  # If the rank is killed, the report still has this update.

    def fact(self, name: Seen, value: Any = True, site: str | None = None, each_site: bool = False) -> None:
        """Each value is written once, or once for `each_site`."""
        key = repr((value, user_site()) if each_site else value)
        if (name, key) not in self._facts:
            self._facts.add((name, key))
            self.write(Fact(name, value, site or user_site()))

    def give_up(self, reason: str) -> NoReturn:
        self.fact(Seen.UNJUDGEABLE, reason)
        self.stopped = True
        raise Stop

    def _before_fetch(self) -> None:
        if os.getpid() == self._pid and threading.current_thread() is threading.main_thread():
            self.by_hand.look()

    def _on_fetch(self) -> None:
        if self.watch:
            self._state_at_rest = randomness.state()

    def _on_forward(self, module: torch.nn.Module) -> None:
        self.heartbeat.beat()
        self.by_hand.look()
        training = torch.is_grad_enabled()
        if training and self.recorder.step == 0:
            self.file.flush()  # If memory runs out now, the ledger still tells which settings the script has.
            self.optimizers.meet_module(module)
            if self.replayer and self.replayer.order.by_hand:
                self.optimizers.stand_in_if_none()
        if self.watch and not training and not self.replayer:
            before, self._state_at_rest = self._state_at_rest, randomness.state()
            if before and before != self._state_at_rest:
                self.fact(Seen.RANDOM_EVALUATION, "torch" if before[1] == self._state_at_rest[1] else "outside")

    def _on_backward(self, roots: Any) -> None:
        if os.getpid() != self._pid:
            return
        self.by_hand.look()
        # Stopping here, and not at the step, lets the script first print what follows its last update.
        if self.recorder.step >= self.steps:
            self.stopped = True
            raise Stop
        if self._backwards > MOST_BACKWARDS:
            raise TaskError(never_stepped(self._backwards))
        if self._backwards == MOST_BY_HAND and self.recorder.step == 0 and self._weights_moved():
            self.give_up(limits.IDLE_OPTIMIZER)
        self._roots = tensors(roots)
        if self.recorder.step == 0:
            self.optimizers.stand_in_if_none(partial(graph.leaves, self._roots))
        self._meet_the_model()
        if self._backwards == 0 and self.recorder.step < CLOSE_LOOK:
            self._look_at_the_graph(self.recorder.step + 1)
        if self.replayer:
            self.replayer.before_backward()
        if self.follower:
            self.follower.before_backward()

    def _look_at_the_graph(self, step: int) -> None:
        self.habits.look_at_the_callers()
        if precision := graph.precision(self._roots):
            self.fact(Seen.PRECISION, precision)
        stepped = {id(weight.leaf()) for track in self.recorder.tracks for weight in track.weights}
        stale = stepped.intersection(map(id, graph.stale_casts(self._roots, step)))
        if step > 1:
            names = self.forwards.names() if stale else {}
            self.fact(Seen.STALE_CASTS, sorted(names.get(key, "a parameter") for key in stale))

    def _meet_the_model(self) -> None:
        """Finds the parameters to record. It runs before each backward, as a script may add some."""
        if self.optimizers.assign_tracks(SketchOfEach if self.replayer else Sketcher) and self.recorder.step == 0:
            weights = self.optimizers.weights()
            self._first_moments = {w: parameters.moments(w.stored()) for w in weights if w.parameter.requires_grad}
            groups = self.optimizers.groups()
            self._first_groups = [groups[weight] for weight in self._first_moments]
            self.device = weights[0].stored().device
            self.fact(Seen.DEVICE, self.device.type)
            self.fact(Seen.GROUP, dist.get_world_size() if dist.is_initialized() else 0)
            if any(isinstance(weight, Mastered) for weight in weights):
                self.fact(Seen.USES, "master weights")
            self._mover = Mover(weights)
            self._first_weights = [track.sketch("values") for track in self.recorder.tracks]

    def _is_a_chunk(self) -> bool:
        """The backward has ended at a detached copy of the model's output. The model's own is still to come."""
        if not self.forwards.awaits_its_backward:
            return False
        return any(not isinstance(leaf, torch.nn.Parameter) for leaf in graph.leaves(self._roots))

    def _on_gradient(self, event: Backward) -> None:
        self.losses.name_terms(event)
        event.outline = graph.outline(self._roots) if event.reaches or not self._backwards else None
        event.pieces = self.forwards.pieces(event)
        if len(self._roots) == 1 and self._roots[0].numel() == 1:
            event.loss = float(local(self._roots[0]).detach()) / event.scale
        self._roots = []
        self._backwards += 1
        self._on_fetch()
        self.by_hand.after_backward()
        if self.replayer:
            self.replayer.after_backward(event)
        if self.follower:
            self.follower.after_backward(event)

    def _on_row(self, row: Row, optimizer: torch.optim.Optimizer) -> None:
        if os.getpid() != self._pid:
            return
        if isinstance(optimizer, torch.optim.LBFGS):
            self.give_up(limits.SEVERAL_GRADIENTS)
        if self.recorder.in_backward:
            self.give_up(limits.STEPS_IN_A_BACKWARD)
        track, earlier = self.recorder.tracks[row.optimizer], self._rows.get(row.optimizer)
        if earlier is None:
            write_json(self.heartbeat.round.file("stepped", self.heartbeat.rank), {}, durable=False)
            site = self.optimizers.built_at.get(id(optimizer))
            self.write(
                Fact(
                    Seen.OPTIMIZER,
                    "update by hand" if row.by_hand else type(optimizer).__name__,
                    site or user_site(),
                    row.optimizer,
                )
            )
        elif earlier.step < row.step:
            self._write_row(earlier)
        scale = getattr(optimizer, "grad_scale", None)
        row.norm = self.by_hand.norm if row.by_hand else track.norm() / (1.0 if scale is None else float(scale))
        self._rows[row.optimizer] = row
        losses = [backward.loss for backward in row.backwards if backward.loss is not None]
        self.heartbeat.beat(step=self.recorder.step, loss=sum(losses) if losses else None)
        if not row.skipped:
            self._mover.before_step(optimizer)
        for weight in track.weights:
            weight.stepped()
        if self.replayer:
            self.replayer.before_step(row, optimizer)
        if self.follower:
            self.follower.before_step(row)
        self.loaders.stepped = True
        if self.recorder.focus in (None, row.optimizer):
            self.loaders.taken, self._backwards = [], 0

    def _on_stepped(self, row: Row) -> None:
        if self.replayer and os.getpid() == self._pid:
            self.replayer.after_step(row)

    def _on_line(self, line: str) -> None:
        for name in self.watch:
            for value, resolution in printing.numbers(name, line):
                self._write_watched(name, value, resolution)

    def on_log(self, numbers: Mapping[str, float]) -> None:
        logged = {name.lower(): value for name, value in numbers.items()}
        for name in self.watch:
            if name.lower() in logged:
                self._write_watched(name, logged[name.lower()], resolution=0.0)

    def _write_watched(self, name: str, value: float, resolution: float) -> None:
        weights = [weight for track in self.recorder.tracks for weight in track.weights]
        sketch = None if self.recorder.in_backward else sketch_of_values(weights)
        self.write(Printed(self.recorder.step, value, resolution, sketch, user_site(), name))
