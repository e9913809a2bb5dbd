"""The time to write a large sweep's report, at first and again. The aim: 540 cells of 2,000 steps within 15 s.

    python benchmarks/report.py [--cells 540] [--steps 2000]

The plan is a real one of the `digits` task, with 9 layouts for each reference. Records and verdicts are made up, and so
are the histories, which have a real run's columns. What is timed is the command `sweepgrad report`.
"""

import argparse
import math
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

import made_up

LAYOUTS = {"world_size": [1, 2, 4], "accum_steps": [1, 2, 4]}
BATCH, EVAL_EVERY = 64, 100


def row(step: int, ranks: int) -> dict:
    norm, seconds = random.lognormvariate(0, 0.5), random.uniform(0.001, 0.002)
    own = {
        "step": step,
        "examples_seen": BATCH * step,
        "effective_batch": BATCH,
        "tokens": float(BATCH),
        "loss": 2.3 * math.exp(-step / 500) + random.uniform(0, 0.2),
        "grad_norm": norm,
        "grad_norm_clipped": min(norm, 1.0),
        "rank_grad_norms": [norm * random.uniform(1, 2) for _ in range(ranks)],
        "clipped": norm > 1,
        "loss_scale": 1.0,
        "skipped": False,
        "syncs": 1,
        "lr": 0.003 / math.sqrt(step),
        "step_seconds": seconds,
        "samples_per_second": BATCH / seconds,
    }
    if step % EVAL_EVERY == 0:
        own |= {"eval/loss": own["loss"] + 0.1, "eval/accuracy": random.uniform(0.8, 0.9)}
    return own


def timed_report(folder: Path) -> str:
    def cpu_seconds() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    started, used = time.perf_counter(), cpu_seconds()
    subprocess.run([sys.executable, "-m", "sweepgrad", "report", folder], check=True, stdout=subprocess.DEVNULL)
    return f"{cpu_seconds() - used:.1f} s of CPU, {time.perf_counter() - started:.1f} s by the clock"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cells", type=int, default=540)
    parser.add_argument("--steps", type=int, default=2000)
    given = parser.parse_args()
    seeds = range(given.cells // math.prod(map(len, LAYOUTS.values())))

    def record(cell) -> dict:
        return {"history": (row(step, cell.world_size) for step in range(1, given.steps + 1))}

    with tempfile.TemporaryDirectory() as home:
        folder = Path(home) / "sweep"
        results = made_up.sweep(folder, record, steps=given.steps, seed=seeds, **LAYOUTS)
        for kept in folder.glob("cells/*/divergence.json"):  # Loading the results has left these.
            kept.unlink()
        print(f"{len(results.cells)} cells of {given.steps} steps")
        print(f"first build: {timed_report(folder)}")
        print(f"rebuild:     {timed_report(folder)}")
        print(f"report.html: {(folder / 'report.html').stat().st_size / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
