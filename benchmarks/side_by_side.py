"""Usage: python benchmarks/side_by_side.py [STEPS]

Twelve one-rank cells of unequal length, run alone and side by side, from the command to its report.
"""

import statistics
import sys
import tempfile
from pathlib import Path

from timing import WORKLOAD, cells, history, python

PAIRS = 3
GRID = ["+task_args.width=512", "seed=0,1,2,3", "accum_steps=1,2,4"]
TIMINGS = ("step_seconds", "samples_per_second")


def numbers(folder: Path) -> dict[str, object]:
    def rows(cell: dict) -> list[dict]:
        return [{name: value for name, value in row.items() if name not in TIMINGS} for row in history(folder, cell)]

    return {cell["id"]: (cell["verdict"], cell["grad_error"], rows(cell)) for cell in cells(folder)}


def main(scratch: Path, steps: int) -> None:
    ratios = []
    for pair in range(PAIRS):
        seconds, folders = {}, {at_once: scratch / f"{pair}-{at_once}" for at_once in ("1", "auto")}
        for at_once, folder in folders.items():
            keys = [f"steps={steps}", f"hydra.launcher.cells_at_once={at_once}", f"hydra.sweep.dir={folder}"]
            seconds[at_once] = python(*WORKLOAD, *GRID, "strict=true", *keys, cwd=scratch).seconds
        assert numbers(folders["1"]) == numbers(folders["auto"])
        ratios.append(seconds["1"] / seconds["auto"])
        print(f"alone {seconds['1']:.1f} s, side by side {seconds['auto']:.1f} s: {ratios[-1]:.2f} times", flush=True)
    print(f"median {statistics.median(ratios):.2f} times, with the same numbers")


if __name__ == "__main__":
    if len(sys.argv) > 2 or not all(map(str.isdigit, sys.argv[1:])):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as place:
        main(Path(place), int(sys.argv[1]) if sys.argv[1:] else 1000)
