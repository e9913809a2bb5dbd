"""How long an audit takes with --resume-with, against the same audit without it.

python benchmarks/resume.py [small] [trainer] [accelerate] [wide]
"""

import statistics
import sys
from pathlib import Path

from timing import HERE, SWEEPGRAD, cells, python, run_parts

PAIRS = 3
SCRIPTS = HERE.parent / "tests" / "support" / "scripts"
TORCHRUN = ["torchrun", "--nproc_per_node=2"]
LOOP = ["--world-size=2", "--accum-steps=2", "--effective-batch=16", "train.py {micro_batch} {accum_steps}"]


def compare(folder: Path, source: str, words: str, command: list[str]) -> None:
    (folder / "train.py").write_text(source)
    ratios = []
    for pair in range(PAIRS):
        plain = python(*SWEEPGRAD, "audit", "--dir", f"plain{pair}", *command, cwd=folder)
        resumed = python(*SWEEPGRAD, "audit", "--dir", f"resumed{pair}", f"--resume-with={words}", *command, cwd=folder)
        (cell,) = cells(folder / f"resumed{pair}")
        if cell["verdict"] != "equivalent":
            sys.exit(f"{resumed.output}\nThe verdict should have been equivalent.")
        ratios.append(resumed.seconds / plain.seconds)
        print(f"audit {plain.seconds:.1f} s, with the resume {resumed.seconds:.1f} s: {ratios[-1]:.2f}", flush=True)
    print(f"median {statistics.median(ratios):.2f}")


def small(folder: Path) -> None:
    """A loop that imports only torch, and makes 12 updates"""
    compare(folder, (SCRIPTS / "resumes.py").read_text(), "", LOOP)


def trainer(folder: Path) -> None:
    """The Trainer"""
    source = (SCRIPTS / "resumes_trainer.py").read_text()
    compare(folder, source, "--resume_from_checkpoint", [*TORCHRUN, "train.py"])


def accelerate(folder: Path) -> None:
    """Accelerate"""
    source = (SCRIPTS / "resumes_accelerate.py").read_text()
    compare(folder, source, "--resume out/step_5", [*TORCHRUN, "train.py"])


def wide(folder: Path) -> None:
    """The Trainer with 2 million weights, for 100 updates, with a checkpoint after 50"""
    source = (SCRIPTS / "resumes_trainer.py").read_text().replace("num_train_epochs=4", "num_train_epochs=50")
    source = source.replace("nn.GELU()", "nn.Linear(24, 40000), nn.GELU(), nn.Linear(40000, 24)")
    source = source.replace("learning_rate=0.01", "learning_rate=1e-4")
    compare(folder, source, "--resume_from_checkpoint", [*TORCHRUN, "train.py", "--save_steps=50"])


if __name__ == "__main__":
    run_parts(__doc__, small, trainer, accelerate, wide)
