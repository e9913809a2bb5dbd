"""False alarms among correct cells, and the smallest injected error that is caught.

Usage: python benchmarks/calibration.py [tasks|scripts] [MODEL ...]. Tasks run on a GPU if there is one.
"""

import sys
import tempfile
from collections import Counter
from pathlib import Path

from timing import HERE, SWEEPGRAD, cells, python

MODELS = {
    "tasks": ["mlp", "dropout", "augmented", "cnn", "transformer", "regression"],
    "scripts": ["mlp", "cnn", "resnet", "transformer"],
}
AMP = "amp=fp32,bf16,fp16"
ERRORS = {"fp32": "3e-7,1e-6,3e-6,1e-5", "bf16": "3e-3,1e-2,2e-2,5e-2", "fp16": "3e-4,1e-3,3e-3,1e-2"}
IN_ONE_TENSOR = {"tasks": "1e-6,1e-5,1e-4", "scripts": "3e-5,1e-4,3e-4,1e-3"}


def sweep(*keys: str) -> list[dict]:
    with tempfile.TemporaryDirectory() as scratch:
        python(*SWEEPGRAD, "-m", *keys, "wandb.mode=off", "hydra.sweep.dir=sweep", cwd=Path(scratch))
        return cells(Path(scratch, "sweep"))


def task(models: list[str]) -> list[str]:
    return [f"task={HERE}/calibration_tasks.py", f"+task_args.model={','.join(models)}"]


def script(models: list[str], errors: str = "0") -> list[str]:
    arguments = "{micro_batch} {accum_steps} {amp} {seed}"
    commands = [f'"{HERE}/calibration_script.py {m} {arguments} {e}"' for m in models for e in errors.split(",")]
    return ["script=" + ",".join(commands), "effective_batch=24"]


def false_alarms(kind: str, found: list[dict]) -> None:
    print(f"{len(found)} correct cells of {kind}: {dict(Counter(cell['verdict'] for cell in found))}")
    for cell in found:
        if cell["verdict"] != "equivalent":
            print(f"  {cell['label']}: {cell['reason'] or cell['causes'] or cell['error']}")
    for name, amp in [("gradient", amp) for amp in ERRORS] + [("precision", "bf16"), ("precision", "fp16")]:
        checks = (check for cell in found if cell["config"]["amp"] == amp for check in cell["checks"])
        own = [check for check in checks if check["name"] == name and check["limit"]]
        limits, worst = sorted(check["limit"] for check in own), max(check["error"] / check["limit"] for check in own)
        print(f"  {name} check, {amp}: limit {limits[0]:.1e} to {limits[-1]:.1e}; error at most {worst:.2f} of it")


def caught(title: str, errors: str, found: list[dict]) -> None:
    def error(cell: dict) -> float:
        config = cell["config"]
        return float(config["script"].split()[-1]) if config["script"] else config["task_args"]["error"]

    counts, sizes = Counter(error(cell) for cell in found if cell["verdict"] == "differs"), errors.split(",")
    print(f"{title}; caught of {len(found) // len(sizes)}: {', '.join(f'{e}: {counts[float(e)]}' for e in sizes)}")


def of_tasks(models: list[str]) -> None:
    layouts = ["world_size=1,2,3", "accum_steps=1,3,8", AMP, "sync=last,every", "seed=range(7)", "steps=3"]
    false_alarms("tasks", sweep(*task(models), *layouts))
    for amp, sizes in ERRORS.items():
        places = {"every tensor": ERRORS["fp32"], "last bias": IN_ONE_TENSOR["tasks"]}
        for where, errors in (places if amp == "fp32" else places | {"low precision": sizes}).items():
            injected = [f"+task_args.error={errors}", f"+task_args.where='{where}'", f"amp={amp}"]
            found = sweep(*task(models), *injected, "world_size=2", "accum_steps=2", "seed=0,1", "steps=1")
            caught(f"{amp}, error in {where}", errors, found)


def of_scripts(models: list[str]) -> None:
    false_alarms("scripts", sweep(*script(models), "world_size=2,3", "accum_steps=1,4", AMP, "seed=range(5)"))
    errors = IN_ONE_TENSOR["scripts"]
    found = sweep(*script(models, errors), "world_size=2", "accum_steps=2", "amp=fp32,bf16")
    caught("fp32 and bf16, error in last bias", errors, found)


if __name__ == "__main__":
    for kind, calibrate in (("tasks", of_tasks), ("scripts", of_scripts)):
        if sys.argv[1:2] in ([], [kind]):
            calibrate(sys.argv[2:] or MODELS[kind])
