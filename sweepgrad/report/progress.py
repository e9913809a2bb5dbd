"""Progress while a sweep runs: a live bar on a terminal, and a plain line for each finished cell elsewhere."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable

from rich.console import Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from sweepgrad.folder.reader import Results
from sweepgrad.report import table
from sweepgrad.report.terminal import console, say

QUIET_SECONDS = 30  # without a line, before a plain log gets one that says what is going on


class Progress:
    def __init__(self, results: Results) -> None:
        self.results, self.total = results, len(results.plan.runnable)
        self.open = list(results.plan.runnable)
        self.counts: Counter[str] = Counter()
        self.live = Live(console=console(), auto_refresh=False, transient=True) if console().is_terminal else None
        self.started = self.spoke = time.monotonic()
        self.next_look = 0.0
        self._collect(announce=False)

    def __enter__(self) -> Progress:
        if self.live:
            self.live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.live:
            self.live.stop()

    def update(self, activity: Callable[[], dict[str, str]], force: bool = False) -> None:
        began = time.monotonic()
        if began < self.next_look and not force:
            return
        self._collect(announce=self.live is None)
        if self.live:
            counts = ", ".join(f"{count} {verdict}" for verdict, count in self.counts.items())
            done = self.counts.total()
            status = f"{done}/{self.total} cells, {began - self.started:.0f} s" + f": {counts}" * bool(counts)
            lines = (
                Text(table.printable(line), no_wrap=True, overflow="ellipsis")
                for line in [status, *self._now(activity())]
            )
            self.live.update(Group(ProgressBar(self.total, done, width=40), Text(""), *lines), refresh=True)
        elif began - self.spoke > QUIET_SECONDS:
            say(f"[{self.counts.total()}/{self.total}] {'; '.join(self._now(activity()))}")
            self.spoke = began
        # The driver must not take a core from the cells that are being timed.
        self.next_look = time.monotonic() + max(0.5, 20 * (time.monotonic() - began))

    def _collect(self, announce: bool) -> None:
        still_open = []
        for name in self.open:
            ended = self.results.store.cell(name).record_file.exists()
            if not ended or (cell := self.results.cell(name))["verdict"] is None:
                still_open.append(name)
                continue
            self.counts[cell["verdict"]] += 1
            if announce:
                say(f"[{self.counts.total()}/{self.total}] {cell['label']}: {table.outcome(cell, {})}")
                self.spoke = time.monotonic()
        self.open = still_open

    def _now(self, activity: dict[str, str]) -> list[str]:
        waiting = {name: activity[name] for name in self.open if name in activity}
        running = [
            f"{self.results.plan.label(name)}: {what}" for name, what in waiting.items() if what.startswith("running")
        ]
        rest = Counter(what for what in waiting.values() if not what.startswith("running"))
        return running[:8] + [f"{count} {what}" for what, count in rest.items()] or ["finishing"]
