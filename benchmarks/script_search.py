"""A script's long run and its search, against torchrun alone. Only sweepgrad writes W&B runs, offline.

python benchmarks/script_search.py [real_run] [long_cell] [twelve_cells]
"""

import itertools
import statistics
import sys
from pathlib import Path

from audit import LAUNCH, launch
from timing import HERE, SWEEPGRAD, cells, python, run_parts

PAIRS = 3
SCRIPT = str(HERE / "long_script.py")
BY_ACCURACY = "best_by=val/accuracy"


def compare(folder: Path, launches: list[list[str]], fixed: str, keys: list[str], verdict: str) -> None:
    ratios, script = [], f'script="torchrun {" ".join(LAUNCH)} {SCRIPT} {fixed}"'
    for pair in range(PAIRS):
        alone = sum(launch(folder, [SCRIPT, *fixed.split(), *own]).seconds for own in launches)
        swept = python(*SWEEPGRAD, "-m", script, *keys, f"hydra.sweep.dir=sweep{pair}", cwd=folder)
        found = cells(folder / f"sweep{pair}")
        if len(found) != len(launches) or any(cell["verdict"] != verdict or cell["stopped_early"] for cell in found):
            sys.exit(f"{swept.output}\nEach cell should have run to its end, and be {verdict}.")
        ratios.append(swept.seconds / alone)
        print(f"torchrun {alone:.1f} s, sweepgrad {swept.seconds:.1f} s: {ratios[-1]:.2f}", flush=True)
    print(f"median {statistics.median(ratios):.2f}")


def real_run(folder: Path) -> None:
    """4,000 updates with probe=false files=in_place network=open"""
    compare(folder, [[]], "--epochs 40", ["probe=false", "files=in_place", "network=open"], "inconclusive")


def long_cell(folder: Path) -> None:
    """The same as a search's only cell, with its audit"""
    compare(folder, [[]], "--epochs 40", [BY_ACCURACY], "equivalent")


def twelve_cells(folder: Path) -> None:
    """Three rates, two seeds and two widths, of 200 updates each"""
    grid = itertools.product(("0.0003", "0.001", "0.003"), "01", ("32", "64"))
    launches = [["--learning_rate", lr, "--seed", seed, "--width", width] for lr, seed, width in grid]
    compare(
        folder,
        launches,
        "",
        ["lr=0.0003,0.001,0.003", "seed=0,1", "+script_args.width=32,64", BY_ACCURACY],
        "equivalent",
    )


if __name__ == "__main__":
    run_parts(__doc__, real_run, long_cell, twelve_cells)
