"""False alarms among correct cells, and the smallest injected error that is caught.

Usage: python benchmarks/calibration.py [MODEL ...]. It runs on a GPU if there is one.
"""

import sys
import tempfile
from collections import Counter
from pathlib import Path

from timing import HERE, SWEEPGRAD, cells, python

MODELS = sys.argv[1:] or ["mlp", "dropout", "cnn", "transformer", "regression"]
COMMON = [
    *SWEEPGRAD,
    "-m",
    f"task={HERE}/calibration_tasks.py",
    f"+task_args.model={','.join(MODELS)}",
    "wandb.mode=off",
]
ERRORS = {"fp32": "3e-7,1e-6,3e-6,1e-5", "bf16": "3e-3,1e-2,2e-2,5e-2", "fp16": "3e-4,1e-3,3e-3,1e-2"}


def false_alarms(scratch: Path) -> None:
    layouts = ["world_size=1,2,3", "accum_steps=1,3,8", "amp=fp32,bf16,fp16", "sync=last,every", "seed=range(4)"]
    python(*COMMON, *layouts, "steps=3", "hydra.sweep.dir=correct", cwd=scratch)
    found = cells(scratch / "correct")
    print(f"{len(found)} correct cells: {dict(Counter(cell['verdict'] for cell in found))}")
    for cell in found:
        if cell["verdict"] != "equivalent":
            print(f"  {cell['label']}: {cell['reason'] or cell['causes'][0]['evidence']}")
    for amp in ERRORS:
        own = [cell for cell in found if cell["config"]["amp"] == amp and cell["tolerance"]]
        tolerances = sorted(cell["tolerance"] for cell in own)
        worst = max(cell["grad_error"] / cell["tolerance"] for cell in own)
        print(f"  {amp}: tolerance {tolerances[0]:.1e} to {tolerances[-1]:.1e}; error at most {worst:.2f} of it")


def sensitivity(scratch: Path, amp: str, errors: str, only_in_low_precision: bool) -> None:
    folder = f"{amp}-{only_in_low_precision}"
    injected = [f"+task_args.error={errors}", f"+task_args.only_in_low_precision={only_in_low_precision}"]
    python(
        *COMMON,
        *injected,
        f"amp={amp}",
        "world_size=2",
        "accum_steps=2",
        "seed=0,1",
        "steps=1",
        f"hydra.sweep.dir={folder}",
        cwd=scratch,
    )
    caught = Counter(
        cell["config"]["task_args"]["error"] for cell in cells(scratch / folder) if cell["verdict"] == "differs"
    )
    shares = ", ".join(f"{error}: {caught[float(error)]}" for error in errors.split(","))
    where = "that precision only" if only_in_low_precision else "any precision"
    print(f"{amp}, error in {where}; of {2 * len(MODELS)}: {shares}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        false_alarms(Path(name))
        for precision, sizes in ERRORS.items():
            sensitivity(Path(name), precision, ERRORS["fp32"], only_in_low_precision=False)
            if precision != "fp32":
                sensitivity(Path(name), precision, sizes, only_in_low_precision=True)
