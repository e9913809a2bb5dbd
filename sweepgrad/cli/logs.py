"""`sweepgrad logs`: what a sweep's ranks and jobs have printed, without its secrets."""

import contextlib
import re
import time
from pathlib import Path

from rich.text import Text

from sweepgrad.driver import control
from sweepgrad.errors import BadInput
from sweepgrad.folder.files import open_fresh, size
from sweepgrad.folder.plan import Plan
from sweepgrad.folder.store import Store
from sweepgrad.jobs.job import load_jobs
from sweepgrad.report import terminal
from sweepgrad.spec import values

LAST_LINES = 20  # of each log, when no cell is named
MOST_BYTES = 2**22  # of one log, from its end
POLL_S, FIRST_ASK_S, LONGEST_ASK_S = 0.5, 2, 60


def show(store: Store, cell: str | None, follow: bool, rank: int | None) -> int:
    plan = store.plan()
    cells = _chosen(plan, cell) if cell else plan.runnable
    most = max(plan.entries[name].settings.world_size for name in cells or plan.cells)
    if rank is not None and not 0 <= rank < most:
        raise BadInput(f"--rank {rank} is not a rank here. Use 0 to {most - 1}.")
    printer = _Printer(store, plan, None if cell else LAST_LINES)
    wait, next_ask = FIRST_ASK_S, 0.0
    while True:
        cells_left = [name for name in cells if not store.cell(name).record()]
        if follow and cells_left and time.monotonic() > next_ask:
            follow = not control.activity(store, terminal.warn).keys().isdisjoint(cells_left)
            wait, next_ask = min(2 * wait, LONGEST_ASK_S), time.monotonic() + wait
        last = not (follow and cells_left)
        if last and printer.offsets:  # A cell's last lines reach its log a moment after its record is written.
            time.sleep(2 * POLL_S)
        for path, title in _logs(store, plan, cells, rank, replays=bool(cell)).items():
            printer.print_new(path, title, last)
        if last:
            break
        time.sleep(POLL_S)
    if printer.current is None:
        advice = " `sweepgrad status` says what the cells wait for." if cells_left else ""
        terminal.say(f"Nothing has been printed.{advice}")
    return 0


def _chosen(plan: Plan, typed: str) -> list[str]:
    """By the start of its id, or by words of its label."""
    words = set(re.split(r"[\s,]+", typed.strip().lower()))
    found = [cell for cell in dict.fromkeys(plan.all_cells + plan.audits) if cell.startswith(typed.strip().lower())]
    found = found or [
        cell for cell in dict.fromkeys(plan.all_cells + plan.audits) if words <= set(plan.label(cell).lower().split())
    ]
    if not found:
        example = plan.cells[0]
        raise BadInput(
            f"{typed} names no cell of this sweep. Give an id from `sweepgrad status`, such as {example}, or its keys, "
            f"such as '{plan.label(example)}'."
        )
    return found


def _logs(store: Store, plan: Plan, cells: list[str], rank: int | None, replays: bool) -> dict[Path, str]:
    """With a title for each."""
    found = _job_logs(store, cells) if rank is None else {}
    for cell in cells:
        ranks = range(plan.entries[cell].settings.world_size) if rank is None else [rank]
        for number in ranks:
            title = f"{plan.label(cell)}, rank {number}"
            found[store.cell(cell).log(number)] = title
            if replays:
                found |= dict.fromkeys(store.cell(cell).replay_logs(number), f"{title} of a replay")
    return found


def _job_logs(store: Store, cells: list[str]) -> dict[Path, str]:
    """They hold what went wrong before any rank reached a cell."""
    found: dict[Path, str] = {}
    for job in load_jobs(store):
        if set(job.cells).intersection(cells):
            title = f"Slurm job {job.slurm_id}" if job.slurm_id else "the local job"
            if job.slurm and "log" in job.slurm:
                found[Path(job.slurm["log"])] = title
            found[job.log] = title
    return found


class _Printer:
    def __init__(self, store: Store, plan: Plan, lines_at_first: int | None) -> None:
        self.store, self.secrets, self.lines_at_first = store, plan.secrets, lines_at_first
        self.offsets: dict[Path, int] = {}
        self.current: Path | None = None

    def print_new(self, path: Path, title: str, last: bool) -> None:
        """Only whole lines until the `last` call, so that no secret is cut in two."""
        first, offset, new = path not in self.offsets, self.offsets.setdefault(path, 0), b""
        if (length := size(path) or 0) > offset:
            with contextlib.suppress(OSError), open_fresh(path) as file:
                if file.seek(max(offset, length - MOST_BYTES)) > offset:
                    file.readline()
                offset, new = file.tell(), file.read()
        new = new if last else new[: max(new.rfind(b"\n"), new.rfind(b"\r")) + 1]
        self.offsets[path] = offset + len(new)
        # A progress bar writes over itself, so only its latest state is shown.
        lines = [line.rstrip("\r").rpartition("\r")[2] for line in new.decode(errors="replace").split("\n")]
        lines = [line for line in lines[: None if lines[-1] else -1] if not line.startswith("submitit INFO")]
        if not (lines := lines[-self.lines_at_first :] if first and self.lines_at_first else lines):
            return
        if path != self.current:
            name = path.relative_to(self.store.path) if path.is_relative_to(self.store.path) else path
            terminal.say(f"==> {title} ({name}) <==")
            self.current = path
        text = Text.from_ansi("\n".join(lines)).plain
        print(values.printable(self.secrets.with_those_in(text).hide(text)), flush=True)
