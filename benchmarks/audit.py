"""How long an audit of a Trainer script takes, against one plain launch of it: python benchmarks/audit.py"""

import statistics
import tempfile
from pathlib import Path

from timing import HERE, SWEEPGRAD, cells, python

SCRIPT, PAIRS = str(HERE / "trainer_script.py"), 3

if __name__ == "__main__":
    ratios = []
    for _ in range(PAIRS):
        with tempfile.TemporaryDirectory() as name:
            launch = ["-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1"]
            plain = python(*launch, SCRIPT, "4", "2", cwd=Path(name))
            options = ["--world-size", "2", "--accum-steps", "2", "--set", "effective_batch=16", "--dir", "sweep"]
            audit = python(*SWEEPGRAD, "audit", *options, SCRIPT, "{micro_batch}", "{accum_steps}", cwd=Path(name))
            (cell,) = cells(Path(name, "sweep"))
        ratios.append(audit.seconds / plain.seconds)
        print(f"torchrun {plain.seconds:.1f} s, audit {audit.seconds:.1f} s ({cell['verdict']}): {ratios[-1]:.2f}")
    print(f"median {statistics.median(ratios):.2f}")
