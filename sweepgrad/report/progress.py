"""Progress while a sweep runs: a live bar on a terminal, and a plain line for each finished cell elsewhere."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from sweepgrad.analysis.reader import Reader
from sweepgrad.report import words
from sweepgrad.report.table import Activities, outcome
from sweepgrad.spec.values import counted, printable

QUIET_SECONDS = 30  # After this long without a line, a plain log gets one that says what is going on.
QUIET_SECONDS_IN_A_LOOK = 5  # at first, since the user has seen nothing yet
REDRAW_SECONDS = 0.5
SHARE_OF_A_CORE = 0.05  # at most, for the driver, which must not slow the cells that are being timed
BAR_WIDTH = 40
MOST_SHOWN = 8  # running cells


class Progress:
    def __init__(self, reader: Reader, say: Callable[[str], None], terminal: Console | None) -> None:
        self.reader, self.say, self.total = reader, say, len(reader.plan.runnable)
        self.open = list(reader.plan.runnable)
        self.is_a_look = any(reader.plan.entries[name].settings.is_pasted for name in self.open)
        self.quiet_seconds = QUIET_SECONDS_IN_A_LOOK if self.is_a_look else QUIET_SECONDS
        self.counts: Counter[str] = Counter()
        self.live = Live(console=terminal, auto_refresh=False, transient=True) if terminal else None
        self.started = self.spoke = time.monotonic()
        self.next_check = 0.0
        self._collect(announce=False)

    def __enter__(self) -> Progress:
        if self.live:
            self.live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.live:
            self.live.stop()

    def update(self, activity: Callable[[], Activities], force: bool = False) -> None:
        began = time.monotonic()
        if began < self.next_check and not force:
            return
        self._collect(announce=self.live is None)
        if self.live:
            self.live.update(self._drawn(activity(), began - self.started), refresh=True)
        elif began - self.spoke > self.quiet_seconds:
            self._announce("; ".join(self._now(activity())))
        self.next_check = time.monotonic() + max(REDRAW_SECONDS, (time.monotonic() - began) / SHARE_OF_A_CORE)

    def _drawn(self, activity: Activities, seconds: float) -> Group:
        done = self.counts.total()
        status = f"{done}/{self.total} cells, {seconds:.0f} s"
        if done:
            status += ": " + ", ".join(f"{count} {verdict}" for verdict, count in self.counts.items())
        bar = ProgressBar(self.total, done, width=BAR_WIDTH)
        if self.is_a_look:
            status = f"Reading the command, {seconds:.0f} s"
            for what in activity.values():
                bar.update(what.step, what.steps or 1)
        lines = (Text(printable(line), no_wrap=True, overflow="ellipsis") for line in [status, *self._now(activity)])
        return Group(bar, Text(""), *lines)

    def _announce(self, text: str) -> None:
        self.say(f"  {text}" if self.is_a_look else f"[{self.counts.total()}/{self.total}] {text}")
        self.spoke, self.quiet_seconds = time.monotonic(), min(2 * self.quiet_seconds, QUIET_SECONDS)

    def _collect(self, announce: bool) -> None:
        still_open = []
        for name in self.open:
            ended = self.reader.store.cell(name).record_file.exists()
            if ended and self.is_a_look:  # It has no verdict.
                continue
            if not ended or (cell := self.reader.cell(name)).verdict is None:
                still_open.append(name)
                continue
            is_brief = self.reader.plan.entries[name].brief  # Such a run is not there to be judged.
            verdict = words.NO_REFERENCE if words.lacks_only_a_reference(cell) else cell.verdict
            self.counts["timed" if is_brief and cell.samples_per_second else verdict] += 1
            if announce and not is_brief:
                self._announce(f"{cell.label}: {outcome(cell, {})}")
        self.open = still_open

    def _now(self, activity: Activities) -> list[str]:
        doing = {name: activity[name] for name in self.open if name in activity}
        if self.is_a_look:  # Its other keys are not known yet.
            ranks = {name: self.reader.plan.entries[name].settings.world_size for name in doing}
            return [f"{counted(ranks[name], 'rank')}: {what.text}" for name, what in doing.items()] or ["finishing"]
        running = [f"{self.reader.plan.label(name)}: {what.text}" for name, what in doing.items() if what.running]
        waiting = Counter(what.text for what in doing.values() if not what.running)
        counts = {"more running": len(running[MOST_SHOWN:])} | waiting
        return running[:MOST_SHOWN] + [f"{count} {what}" for what, count in counts.items() if count] or ["finishing"]
