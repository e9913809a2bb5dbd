"""Usage: python benchmarks/speed.py [grid] [stock] [update] [recorder] [scale] [startup]   (default: all)"""

import itertools
import re
import statistics
from collections import defaultdict
from pathlib import Path

from timing import AXES, HERE, SWEEPGRAD, WORKLOAD, cells, history, python, run_parts

REPEATS, PAIRS = 3, 5


def grid(scratch: Path) -> None:
    """54 cells: the floor and sweepgrad."""
    times: dict[str, list[float]] = defaultdict(list)
    for repeat in range(PAIRS):
        for name, arguments in {
            "sweepgrad": [*WORKLOAD, *AXES, "steps=30", "strict=true", f"hydra.sweep.dir={repeat}"],
            "floor": [str(HERE / "floor.py")],
            "floor, taking turns": [str(HERE / "floor.py"), "--take-turns"],
        }.items():
            times[name].append(python(*arguments, cwd=scratch).seconds)
        assert len(list(scratch.glob(f"{repeat}/wandb/**/*.wandb"))) == 54
    for name, seconds in times.items():
        ratios = [own / other for own, other in zip(times["sweepgrad"], seconds, strict=True)]
        print(f"{name}: {_spread(seconds)} s; sweepgrad takes {_spread(ratios)} times that")


def stock(scratch: Path) -> None:
    """The same 54 cells on the stock stack, which takes minutes."""
    print(f"{python(str(HERE / 'stock.py'), '-m', *AXES, cwd=scratch).seconds:.0f} s")


def _bare(scratch: Path, steps: int, *flags: str) -> dict[str, float]:
    torchrun = "-m torch.distributed.run --nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0"
    script = [str(HERE / "plain.py"), str(steps), "large", *flags]
    return _printed(python(*torchrun.split(), "--local-addr=127.0.0.1", *script, cwd=scratch).output)


def _spread(numbers: list[float]) -> str:
    return f"{statistics.median(numbers):.2f} ({min(numbers):.2f} to {max(numbers):.2f})"


def _printed(output: str) -> dict[str, float]:
    return {name: float(value) for name, value in re.findall(r"(\w+)_seconds=([\d.e-]+)", output)}


def update(scratch: Path) -> None:
    """10.4 million parameters, 2 ranks, 2 micro-batches: an update of ours against the bare loop's."""
    large = ["+task_args.width=1600", "+task_args.depth=4", "world_size=2", "accum_steps=2", "steps=25"]
    loops = {"ddp": {"DDP's defaults": [], "bucket views": ["--views"]}, "fsdp": {"fully_shard": ["--fsdp"]}}
    ratios: dict[str, list[float]] = defaultdict(list)
    for repeat, parallel in itertools.product(range(PAIRS), loops):
        folder = scratch / f"{parallel}{repeat}"
        bare = {name: _bare(scratch, 25, *flags) for name, flags in loops[parallel].items()}
        python(*WORKLOAD, *large, f"parallel={parallel}", "reference=none", f"hydra.sweep.dir={folder}", cwd=scratch)
        (cell,) = cells(folder)
        own = statistics.median(row["step_seconds"] for row in history(folder, cell)[2:])
        ratios[f"seconds of an update under {parallel}"].append(own)
        for name, seconds in bare.items():
            ratios[f"time, against {name}"].append(own / seconds["median"])
            ratios[f"reported samples/s, against {name}"].append(cell["samples_per_second"] * seconds["mean"] / 64)
    for name, numbers in ratios.items():
        print(f"{name}: {_spread(numbers)}")


def recorder(scratch: Path) -> None:
    """The same loop as an audited script; then a small one, for the recorder's memory."""

    def audit(name: str, steps: int, size: str) -> tuple[dict[str, float], float]:
        options = ["--world-size=2", f"--steps={steps}", f"--dir={name}"]
        python(*SWEEPGRAD, "audit", "--set=infer=none", *options, str(HERE / "plain.py"), str(steps), size, cwd=scratch)
        (cell,) = cells(scratch / name)
        log = (scratch / name / "cells" / cell["id"] / "rank0.log").read_text()
        return _printed(log), cell["peak_memory_bytes"] / 2**20

    for repeat in range(REPEATS):
        bare, (recorded, _) = _bare(scratch, 30)["median"], audit(f"large{repeat}", 30, "large")
        print(f"recorded {recorded['median']:.3f} s, plain {bare:.3f} s: {recorded['median'] / bare:.2f} times")
    for steps in (200, 2000, 10000):
        print(f"{steps} recorded updates: a rank grew by {audit(f'small{steps}', steps, 'small')[1]:.1f} MiB")


def scale(scratch: Path) -> None:
    """Ten times the cells, and ten times the steps, on two ranks."""
    for name, seeds, steps in (("base", 1, 30), ("cells", 10, 30), ("steps", 1, 300)):
        arguments = [
            *WORKLOAD,
            *AXES,
            "world_size=2",
            f"seed=range({3 * seeds})",
            f"steps={steps}",
            f"hydra.sweep.dir={name}",
        ]
        timed, count = python(*arguments, cwd=scratch, memory=True), 54 * seeds
        print(
            f"{count} cells x {steps} steps: {timed.seconds:.0f} s, {timed.seconds / count:.2f} s per cell, "
            f"{1000 * timed.seconds / count / steps:.1f} ms per step, driver {timed.driver_mib:.0f} MiB, "
            f"rank {timed.rank_mib:.0f} MiB; running it again takes {python(*arguments, cwd=scratch).seconds:.1f} s"
        )


def startup(scratch: Path) -> None:
    """Commands that should answer at once."""
    for name, arguments, status in (
        ("--help", [*SWEEPGRAD, "--help"], 0),
        ("a bad value", [*SWEEPGRAD, "amp=fp8"], 2),
        ("a missing task", [*SWEEPGRAD, "task=missing.py"], 2),
        ("a dry run of 1,080 cells", [*WORKLOAD, *AXES, "seed=range(20)", "--dry-run"], 0),
        ("the same for Slurm", [*WORKLOAD, *AXES, "seed=range(20)", "--dry-run", "hydra/launcher=slurm"], 0),
    ):
        seconds = [python(*arguments, cwd=scratch, status=status).seconds for _ in range(REPEATS)]
        print(f"{name}: {statistics.median(seconds):.2f} s")


if __name__ == "__main__":
    run_parts(__doc__, grid, stock, update, recorder, scale, startup)
