"""One rank of the unbroken run, or of a resumed one. The script keeps its own precision and its own seeds."""

import contextlib
import json
import os
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from sweepgrad.audit.observers.forwards import CLOSE_LOOK
from sweepgrad.audit.observers.schedules import Schedules
from sweepgrad.audit.rendezvous import Rendezvous
from sweepgrad.audit.resume import holders, moments
from sweepgrad.audit.resume.chance import Chance
from sweepgrad.audit.resume.checkpoints import LOOK_BACK, Checkpoints, Likeness
from sweepgrad.audit.resume.flags import SavingFlags
from sweepgrad.audit.resume.intakes import Intakes
from sweepgrad.audit.resume.lines import LoadingLines
from sweepgrad.audit.resume.moments import Moments, Taken
from sweepgrad.audit.resume.orders import ResumeOrders
from sweepgrad.audit.watcher import Watcher
from sweepgrad.errors import TaskError
from sweepgrad.folder.round import Heartbeat
from sweepgrad.ledger import Backward, Fact, Replay, Role, Row, Seen
from sweepgrad.ledger.resumes import Saving, Subject
from sweepgrad.measure.patching import LINES
from sweepgrad.runtime.meeting import RankInfo
from sweepgrad.sandbox import support
from sweepgrad.sandbox.entry import Sandbox
from sweepgrad.sandbox.files.written import WrittenFiles
from sweepgrad.sandbox.outside import Outside
from sweepgrad.spec.resuming import ResumeWords

# The updates after the checkpoint: as many as fit in this time, so that a quick script reaches its epoch's end.
FOLLOWING_S, FEWEST_FOLLOWING, MOST_FOLLOWING = 0.3, 5, 30
TO_THE_END_S = 1.5
MOST_TRIALS = 3  # updates before the checkpoint is opened, as a CUDA graph's warm-up makes
ENDED = "a rank has ended"  # a key in the ranks' store
UNPROTECTED = "This machine cannot keep a script from your files, so it was not stopped and resumed."


def prepare(sandbox: Sandbox, replay: Replay | None, rank_info: RankInfo, heartbeat: Heartbeat) -> "ResumeRun | None":
    """Call it before the sandbox is entered. None for a run of another kind."""
    if replay is None or replay.role not in Role.of_a_resume():
        return None
    if not sandbox.cell.needs_protection and support.why_unprotected():
        raise TaskError(UNPROTECTED)
    return (UnbrokenRun if replay.role == Role.UNBROKEN else ResumedRun)(sandbox, rank_info, heartbeat)


class ResumeRun:
    """What both do. The watcher and the forwards call the public methods."""

    resumed: bool

    def __init__(self, sandbox: Sandbox, rank_info: RankInfo, heartbeat: Heartbeat) -> None:
        self.rank_info, self.heartbeat, self.folder = rank_info, heartbeat, sandbox.folder.resume
        self.orders, self.words = ResumeOrders.read(self.folder), ResumeWords.read(sandbox.cell.resume_with or "")
        self.files = sandbox.written()
        self.chance = Chance()
        self.taken: deque[Taken] = deque()
        self.number = 0  # of the moment in progress
        self.with_the_state = True  # of the optimizer, which is compared only where a run may have resumed
        self._weights_of = 0  # the moment that the checkpoint is of
        self._has_begun = False  # with a backward
        self._has_a_gradient = False  # before the running backward

    def run(self, watcher: Watcher, rendezvous: Rendezvous, command: list[str], *rest: Any) -> None:
        """In place of the watcher's `run`."""
        self.watcher, self.rendezvous = watcher, rendezvous
        self.moments = Moments(watcher.optimizers, with_the_rest=self.rank_info.rank == 0)
        self.intakes, self.schedules = Intakes(watcher.loaders, self.chance, self.resumed), Schedules()
        watcher.follower = watcher.forwards.hooks = self
        try:
            self._run(command, *rest)
        finally:  # A difference may have led to the error.
            self._write(has_stopped=True)

    def _write(self, has_stopped: bool) -> None:
        """A moment follows its micro-batches, so that a ledger that is cut short holds none without them."""
        watcher = self.watcher
        for intake in self.intakes.taken:
            watcher.write(intake)
        if has_stopped and (rest := self.intakes.rest_of_the_epoch(self._weights_of)):
            watcher.write(rest)
        stepped = [taken for taken in self.taken if taken.moment.step]
        if not stepped:
            return
        names = moments.namer(watcher.optimizers, watcher.forwards.names())
        for taken in stepped:
            taken.moment.forecasts = self.schedules.forecasts(taken.schedulers) if has_stopped else {}
            watcher.write(moments.named(taken, names))

    def _run(self, command: list[str], *rest: Any) -> None:
        raise NotImplementedError

    def _at_the_step(self, taken: Taken) -> None:
        """Before the first optimizer's."""
        raise NotImplementedError

    def _meet(self, name: str) -> None:
        """Waits for the other ranks, unless one has ended. It is no collective, so the script's keep their order."""
        store, ranks = self.rendezvous.store, self.rank_info.world_size
        if store.add(name, 1) < ranks:
            self.rendezvous.wait_until(lambda: store.add(name, 0) >= ranks or store.check([ENDED]))

    def start_again(self) -> None:
        """The forwards since the last backward lead to none."""
        self.intakes.forward = None
        if not self._has_begun:
            self.moments.start_again()

    @contextlib.contextmanager
    def around_forward(self, module: nn.Module, arguments: Any) -> Iterator[None]:
        if not torch.is_grad_enabled():
            yield
            return
        if self.intakes.forward and not self.intakes.forward.training and module.training:
            self.start_again()  # It evaluated without no_grad().
        if not self._has_begun:
            self.moments.before_forward(module)
        with self.intakes.around_forward(module, arguments, self.number):
            yield

    def before_backward(self) -> None:
        self._has_a_gradient = self.moments.has_a_gradient()
        if not self._has_begun:
            self._has_begun = True
            self.taken.append(self.moments.take(self.number, self.with_the_state))

    def after_backward(self, event: Backward) -> None:
        self.intakes.after_backward(event, self.number, self._has_a_gradient)

    def before_step(self, row: Row) -> None:
        if not self.taken:
            return
        taken = self.taken[-1]
        moments.note_the_step(taken.moment, row)
        if self._has_begun:
            taken.moment.numbers[Subject.SCHEDULER] = self.schedules.numbers()
            self._at_the_step(taken)
            self._has_begun, self.number = False, self.number + 1


class UnbrokenRun(ResumeRun):
    resumed = False

    def __init__(self, sandbox: Sandbox, rank_info: RankInfo, heartbeat: Heartbeat) -> None:
        super().__init__(sandbox, rank_info, heartbeat)
        self.search_until = (
            sandbox.cell.last_update + 1
        )  # A checkpoint after the last of them is seen before the next step.
        self.following = FEWEST_FOLLOWING
        self._searching, self._kept_at = True, -1
        self._last_step = 0  # that is compared
        self._seconds: list[float] = []  # of each update, without the waits here
        self._left = time.monotonic()
        if rank_info.local_rank == 0:
            self.outside = Outside(self.files, heartbeat.beat)
        if rank_info.rank == 0:
            named = self.words.paths(sandbox.cell.workdir or ".")
            self.checkpoints = Checkpoints(self.outside, self.orders, named, heartbeat)

    def _run(self, command: list[str], *rest: Any) -> None:
        self.flags = SavingFlags()
        self.watcher.steps = self.search_until
        try:
            self.watcher.run(command, *rest)
        finally:
            self.rendezvous.store.set(ENDED, "")
        self.chance.forget_before(self._weights_of)
        self.chance.write(self.folder.random_states(self.rank_info.rank))
        if self.rank_info.rank == 0:
            self.watcher.write(self._saving())

    def _saving(self) -> Saving:
        found = self.checkpoints
        saved_last = found.look_at_the_end(self.number, self.watcher.optimizers.weights())
        return Saving(
            found.moment,
            found.files,
            found.later,
            found.named,
            self.watcher.recorder.step,
            self.following,
            found.saved_first,
            saved_last,
            self.flags.likeliest(),
            os.getcwd(),
        )

    def _at_the_step(self, taken: Taken) -> None:
        self._seconds.append(time.monotonic() - self._left)
        if self.number == 0:
            self.flags.look_at(holders.variables())
        if self._searching:
            self._search(taken)
        self.with_the_state = self._searching or self.number == self._kept_at
        self._forget()
        self._left = time.monotonic()

    def _search(self, taken: Taken) -> None:
        """No rank is saving now, and none goes on before the files have been put aside."""
        store, key, step = self.rendezvous.store, f"files {self.number}", self.watcher.recorder.step
        self._meet(f"step {self.number}")
        if self.rank_info.rank == 0:
            store.set(key, json.dumps(self._look(step)))
        self.rendezvous.wait_until(lambda: store.check([key]) or store.check([ENDED]))
        if not store.check([key]):
            return
        self.search_until, following, weights_of = json.loads(store.get(key))
        self._searching = step < self.search_until
        if following:
            self.following, self._kept_at, self._weights_of = following, self.number, weights_of
            self._last_step = step - 1 + following
            self._put_aside(taken)
        self.watcher.steps = max(self._last_step, self.search_until)

    def _look(self, step: int) -> tuple[int, int, int]:
        """The last step at which to look; the updates that follow, or 0 if the files are not to be put aside; and the
        moment whose weights those hold.
        """
        found, until = self.checkpoints, self.search_until
        was_certain = found.best == Likeness.CERTAIN
        if not found.look(self.number, self.watcher.optimizers.weights(), self._is_within_a_later_epoch()):
            return until, 0, 0
        if found.best == Likeness.CERTAIN:
            until = step if was_certain else max(step, min(until, self._another_by(step)))
        return until, self._how_many_follow(step), found.weights_of

    def _epochs(self) -> list[int]:
        """The pass that each moment's last batch came from."""
        return list({one.moment: one.epoch for one in self.intakes.taken if one.epoch is not None}.values())

    def _is_within_a_later_epoch(self) -> bool:
        epochs = self._epochs()
        return len(epochs) > 2 and epochs[0] != epochs[-2] == epochs[-1]

    def _another_by(self, step: int) -> int:
        """A checkpoint in the first epoch cannot show that the epoch is forgotten. If the second is near, one in that
        is waited for, up to the step that this returns.
        """
        current = self.watcher.loaders.training
        if self.orders.passed_over or len(set(self._epochs())) != 1 or not (current and current.epoch.batches):
            return step
        epoch = current.epoch.batches * step // current.claimed  # in updates
        in_the_second_epoch = epoch + 2 * step  # Checkpoints come every `step` updates, so one falls before this.
        last = min(in_the_second_epoch, step + LOOK_BACK, (self.orders.updates or self.search_until) - 1)
        return last if last > epoch + 1 else step

    def _put_aside(self, taken: Taken) -> None:
        taken.schedulers = self.schedules.copies()
        if self.rank_info.local_rank == 0:
            try:
                self.outside.call(WrittenFiles.put_aside, self.folder.files, self.rank_info.node)
            except OSError as error:
                self.rendezvous.give_up(f"Its checkpoint could not be copied: {error.strerror}.")
        self._meet(f"copied {self.number}")

    def _how_many_follow(self, step: int) -> int:
        """If the script's end is near, both runs go there: an epoch that is done twice may show in nothing else."""
        seconds, left = min(self._seconds), (self.orders.updates or 0) - step + 1
        if 0 < left * seconds <= TO_THE_END_S:
            return max(FEWEST_FOLLOWING, left + 1)
        return min(MOST_FOLLOWING, max(FEWEST_FOLLOWING, int(FOLLOWING_S / seconds)))

    def _forget(self) -> None:
        """The moments that no resumed run can be held against."""
        oldest = (self._kept_at if self._kept_at >= 0 else self.number) - LOOK_BACK
        self.chance.forget_before(oldest)
        while self.taken and self.taken[0].moment.number < oldest:
            self.taken.popleft()


class ResumedRun(ResumeRun):
    resumed = True

    def __init__(self, sandbox: Sandbox, rank_info: RankInfo, heartbeat: Heartbeat) -> None:
        super().__init__(sandbox, rank_info, heartbeat)
        if rank_info.local_rank == 0:
            self.files.take_up(self.folder.files, rank_info.node)
        if rank_info.rank == 0:
            for path in self.orders.hidden:
                self.files.hide(path)
        self.chance.read(self.folder.random_states(rank_info.rank))
        self._has_written = False
        os.environ.update(self.words.variables)

    def _run(self, command: list[str], *rest: Any) -> None:
        self.loading = LoadingLines(self.orders.checkpoint, self._on_loading)
        self._meet("the files are there")
        try:
            self.watcher.run([*command, *self.words.arguments], *rest)
        except Exception as error:
            self.loading.raised(error)
            raise

    def _write(self, has_stopped: bool) -> None:
        """It begins with the lines. What follows them takes the place of what was written before."""
        self.watcher.write(self.loading.lines)
        for line in list(LINES.items()):
            self.watcher.write(Fact(Seen.LINE, line))
        super()._write(has_stopped)
        self.watcher.file.flush()

    def _on_loading(self, subject: Subject) -> None:
        """What the script did before is no training. It may have stepped, so that its optimizer has a state to fill."""
        if subject == Subject.LOADING and self.number <= MOST_TRIALS:
            self.watcher.steps += self.watcher.recorder.step
            self.taken.clear()
            self.intakes.taken.clear()
            self.number, self.with_the_state, self._has_begun, self._has_written = 0, True, False, False
        self.start_again()

    def _at_the_step(self, taken: Taken) -> None:
        if self.number == 0:
            taken.schedulers = self.schedules.copies()
        self.with_the_state = False
        if not self._has_written and self.number and self.watcher.recorder.step >= CLOSE_LOOK:
            self._has_written = True  # in case it stalls. By now, the parameters have their names.
            self._write(has_stopped=False)
