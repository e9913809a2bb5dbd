"""Run a search's stages: brief timings in a folder of their own, and the leaders as an ordinary sweep that grows."""

import functools
import itertools
import shlex
from dataclasses import replace

from sweepgrad import report, tracking
from sweepgrad.analysis.reader import Reader
from sweepgrad.analysis.tuning import TuneResult, discard
from sweepgrad.driver import sweep
from sweepgrad.folder.files import read_json, write_json
from sweepgrad.folder.store import Store
from sweepgrad.report.formats import short
from sweepgrad.results import CellResult, SweepResult
from sweepgrad.spec.cell import Cell
from sweepgrad.spec.launchers import LocalKeys
from sweepgrad.spec.request import Request
from sweepgrad.spec.values import counted, size
from sweepgrad.tuning import answer, noise
from sweepgrad.tuning.scripts import Script
from sweepgrad.tuning.search import LayoutSearch, rate
from sweepgrad.tuning.space import Layout, Space, check

BRIEF_STEPS = 10  # of which the first two are not timed
REPEAT_S = 3  # that a repeated timing should last, between BRIEF_STEPS and `steps`
OF_A_TIMING = ("samples_per_second", "speed_error", "timing_caveat", "peak_memory_bytes")
MANY_STEPS = 1000  # as from a config that is meant for training to the end


def run(request: Request, listener: sweep.Listener) -> tuple[TuneResult, list[str]]:
    """The answer, and lines that say where the W&B runs are. Raises BadInput before anything runs."""
    check(request)
    script = Script.read(request, listener) if request.cells[0].script else None
    stages = _Stages(request, Space.of(request, script), replace(listener, warn=functools.cache(listener.warn)))
    search, store = stages.search, stages.store
    sweep.check(stages.verifying(search.to_time()), stages.listener.warn)
    tracking.resolve(request.options.wandb, stages.listener.warn)
    limit = f" and {size(search.space.memory_limit)} for each rank" if search.space.memory_limit else ""
    listener.say(
        f"Searching {search.space.description}\n"
        f"for effective_batch={search.space.base.effective_batch}{limit}, in {short(store.path)}"
    )
    if (base := search.space.base).epochs or base.last_update >= MANY_STEPS:
        length = f"epochs={base.epochs}" if base.epochs else f"steps={base.steps}"
        fix = "epochs=null steps=100" if base.epochs else "steps=100"
        listener.warn(f"each leader will be trained for {length}. {fix} is enough to verify and time it.")
    if request.options.dry_run:
        sweep.run(stages.timing([stages.brief(layout) for layout in search.to_time()]), stages.listener)
        why = "These are the first brief timings. The search chooses the rest from them."
        return replace(answer.conclude(search, store.path), why_no_best=why), []
    with sweep.as_the_only_driver(store, "tune"):
        discard(store)
        try:
            stages.run()
        except KeyboardInterrupt:
            folder = shlex.quote(short(store.path))
            listener.say(f"The search has no answer yet. To go on, run the same command with hydra.sweep.dir={folder}")
            raise
        tuning = answer.conclude(search, store.path)
        tuning.save()
        if search.verified:
            report.write_files(Reader(store))
    return tuning, stages.links


class _Stages:
    def __init__(self, request: Request, space: Space, listener: sweep.Listener) -> None:
        self.search, self.listener, self.store = LayoutSearch(space), listener, Store(request.folder)
        self.links: list[str] = []
        self._asked: list[Layout] = []  # of the sweep, which adds the reference by itself
        self._timed: list[Cell] = []  # in the timings' folder, which also grows
        self._plain: dict[Layout, CellResult] = {}  # a script's verified layouts, run again to be timed
        # A config that is also swept may set these, and they say nothing of a layout.
        options = replace(request.options, best_by=None, baseline=None, question=None, see_also=None, memory_limit=None)
        choices = self.search.space.choices
        named = tuple(key for key in Layout._fields if key not in choices or len(choices[key]) > 1)
        self._request = replace(request, options=options, groups=(), swept=named, grows=True)

    def run(self) -> None:
        search = self.search
        while True:
            if layouts := search.to_time():
                self.listener.say(f"Timing {counted(len(layouts), 'layout')} briefly.")
                results = self._time(self.timing([self.brief(layout) for layout in layouts]))
                search.timed |= dict(zip(layouts, results, strict=True))
            elif layouts := search.to_verify():
                self.listener.say(f"Verifying {counted(len(layouts), 'layout')}, with each timing taken alone.")
                self._verify(layouts)
            elif repeats := search.to_repeat():
                self.listener.say(f"Timing {counted(len(dict(repeats)), 'close layout')} again.")
                self._repeat(repeats)
            else:
                break
        if search.verified:
            self._publish()

    def brief(self, layout: Layout) -> Cell:
        cell = self.search.space.cell(layout)
        if cell.script:
            return replace(cell, steps=BRIEF_STEPS, probe=False)
        return replace(cell, steps=BRIEF_STEPS, epochs=None, eval_every=0, probe=False, save_weights=False)

    def timing(self, cells: list[Cell]) -> Request:
        request, search = _without_wandb(self._request), self.search
        request = _one_at_a_time(request) if search.space.script else request
        return replace(
            request,
            cells=[*self._timed, *cells],
            options=replace(request.options, reference="none"),
            folder=self.store.timings,
            brief=True,
            tried=frozenset(cell.id for cell in itertools.chain(search.timed.values(), *search.repeats.values())),
        )

    def verifying(self, layouts: list[Layout]) -> Request:
        return replace(
            _one_at_a_time(self._request),
            cells=[self.search.space.cell(layout) for layout in [*self._asked, *layouts]],
            tried=frozenset(cell.id for cell in self.search.verified.values()),
        )

    def _time(self, request: Request) -> list[CellResult]:
        """The results of its new cells."""
        new = _finished(sweep.run_quietly(request, self.listener)).cells[len(self._timed) :]
        self._timed = list(request.cells)
        for cell in new:
            record = Store(request.folder).cell(cell.id).record() or {}
            self.search.contention[cell.id] = noise.Contention(noise.ranks_shared(record))
        return new

    def _repeat(self, repeats: list[tuple[Layout, int]]) -> None:
        """Each turn has a seed of its own, or for a script a length, which makes it another cell."""
        search, base = self.search, self.search.space.base
        updates = round(REPEAT_S * rate(search.timing(repeats[0][0])) / base.effective_batch)
        steps = max(BRIEF_STEPS, min(updates, base.last_update))
        cells = [replace(self.brief(own), steps=steps, seed=base.seed ^ (turn + 1)) for own, turn in repeats]
        if search.space.script:
            cells = [replace(self.brief(own), steps=steps + turn + 1) for own, turn in repeats]
        for (layout, _), cell in zip(repeats, self._time(_one_at_a_time(self.timing(cells))), strict=True):
            search.repeats.setdefault(layout, []).append(cell)

    def _verify(self, layouts: list[Layout]) -> None:
        is_local = isinstance(self._request.launcher, LocalKeys)  # A login node's load says nothing of a job's.
        before = noise.busy_cores() if is_local else 0.0
        results = _finished(sweep.run(_without_wandb(self.verifying(layouts)), self.listener).results)
        self._asked += layouts
        found = dict(zip([Layout(), *self._asked], [*results.references, *results.cells], strict=True))
        if self.search.space.script:
            found = self._timed_without_the_recorder(found)
        busy = (before + noise.busy_cores()) / 2 if is_local else 0.0
        self.search.verified = {layout: self._with_noise(cell, busy) for layout, cell in found.items()}

    def _timed_without_the_recorder(self, verified: dict[Layout, CellResult]) -> dict[Layout, CellResult]:
        new = [layout for layout in verified if layout not in self._plain]
        cells = [replace(self.brief(layout), steps=self.search.space.base.steps) for layout in new]
        self._plain |= dict(zip(new, self._time(self.timing(cells)), strict=True))
        return {
            layout: replace(cell, **{name: getattr(self._plain[layout], name) for name in OF_A_TIMING})
            for layout, cell in verified.items()
        }

    def _publish(self) -> None:
        """Only now, with no cell left to run: beside ranks that fill the cores, W&B's worker would slow them."""
        outcome = sweep.run(
            replace(self.verifying([]), has_grown=True), replace(self.listener, say=lambda message: None)
        )
        commands = {cell.id: cell.command for cell in outcome.results.references + outcome.results.cells}
        self.search.verified = {
            own: replace(cell, command=commands[cell.id]) for own, cell in self.search.verified.items()
        }
        self.links = outcome.links

    def _with_noise(self, cell: CellResult, busy: float) -> CellResult:
        """The load is noted once for each run of a cell, since a search that resumes must go by the load of then."""
        if not cell.samples_per_second:
            return cell
        folder, launcher = self.store.cell(cell.id), self._request.launcher
        noted = read_json(folder.load_file) or {}
        if noted.get("speed") != cell.samples_per_second:
            threads = max(self.search.space.choices["world_size"]) * (launcher.cpus_per_task or 1)
            noted = {"speed": cell.samples_per_second, "caveat": noise.crowding(busy, threads)}
            write_json(folder.load_file, noted, durable=False)
        self.search.contention[cell.id] = noise.Contention(noise.ranks_shared(folder.record() or {}), noted["caveat"])
        drift = 0.0 if self.search.space.script else noise.drift(folder.history())  # A script's error has it.
        return replace(cell, speed_error=max(drift, cell.speed_error or 0.0))


def _one_at_a_time(request: Request) -> Request:
    launcher = request.launcher
    return replace(request, launcher=replace(launcher, cells_at_once=1)) if isinstance(launcher, LocalKeys) else request


def _without_wandb(request: Request) -> Request:
    return replace(request, options=replace(request.options, wandb=replace(request.options.wandb, mode="disabled")))


def _finished(results: SweepResult) -> SweepResult:
    if any(cell.verdict is None for cell in results.cells):
        raise KeyboardInterrupt  # Its job was cancelled.
    return results
