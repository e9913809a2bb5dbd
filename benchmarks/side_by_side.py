"""Usage: python benchmarks/side_by_side.py [long_updates] [short_updates]   (default: both)

Twelve one-rank cells of unequal length, run alone and side by side, from the command to its report.
"""

import statistics
from pathlib import Path

from timing import WORKLOAD, cells, history, python, run_parts

PAIRS = 3
GRID = ["seed=0,1,2,3", "accum_steps=1,2,4", "strict=true"]
TIMINGS = ("step_seconds", "samples_per_second")


def _numbers(folder: Path) -> dict[str, object]:
    def rows(cell: dict) -> list[dict]:
        return [{name: value for name, value in row.items() if name not in TIMINGS} for row in history(folder, cell)]

    return {cell["id"]: (cell["verdict"], cell["grad_error"], rows(cell)) for cell in cells(folder)}


def _compare(scratch: Path, *workload: str) -> None:
    ratios = []
    for pair in range(PAIRS):
        seconds, folders = {}, {at_once: scratch / f"{pair}-{at_once}" for at_once in ("1", "auto")}
        for at_once, folder in folders.items():
            keys = [f"hydra.launcher.cells_at_once={at_once}", f"hydra.sweep.dir={folder}"]
            seconds[at_once] = python(*WORKLOAD, *GRID, *workload, *keys, cwd=scratch).seconds
        assert _numbers(folders["1"]) == _numbers(folders["auto"])
        ratios.append(seconds["1"] / seconds["auto"])
        print(f"alone {seconds['1']:.1f} s, side by side {seconds['auto']:.1f} s: {ratios[-1]:.2f} times", flush=True)
    print(f"median {statistics.median(ratios):.2f} times, with the same numbers")


def long_updates(scratch: Path) -> None:
    """2.2 million parameters, a batch of 256, and 100 updates."""
    _compare(scratch, "+task_args.width=1024", "+task_args.depth=2", "effective_batch=256", "steps=100")


def short_updates(scratch: Path) -> None:
    """0.3 million parameters, a batch of 64, and 1,000 updates, so that W&B's worker needs a part of a core."""
    _compare(scratch, "+task_args.width=512", "steps=1000")


if __name__ == "__main__":
    run_parts(__doc__, long_updates, short_updates)
