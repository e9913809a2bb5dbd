"""Usage: python benchmarks/memory.py [probes] [accumulation] [causal_lm]   (default: all)

Each figure is the peak resident memory of the largest rank. causal_lm needs the `hf` extra, and downloads distilgpt2.
"""

import itertools
import tempfile
from pathlib import Path

from timing import HERE, SWEEPGRAD, WORKLOAD, Timed, cells, python, run_parts

COPY_MIB = (64 * 2240 + 6 * 2240**2 + 2240 * 10) * 4 / 2**20


def _cell(scratch: Path, *keys: str) -> tuple[Timed, dict]:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    timed = python(*keys, "wandb.mode=disabled", f"hydra.sweep.dir={folder}", cwd=scratch, memory=True)
    return timed, cells(folder)[0]


def probes(scratch: Path) -> None:
    """What probes add to an MLP of 30 million parameters on 2 ranks. SGD keeps no state that could hide any of it."""
    model = [*WORKLOAD, "+task_args.width=2240", "+task_args.depth=6", "world_size=2", "accum_steps=2", "steps=3"]
    for parallel, amp, optimizer in itertools.product(("ddp", "fsdp"), ("fp32", "bf16"), ("sgd", "adamw")):
        keys = [f"parallel={parallel}", f"amp={amp}", f"optimizer={optimizer}"]
        without, probed = (
            _cell(scratch, *model, *keys, "effective_batch=8", "reference=none", f"probe={probe}")[0].rank_mib
            for probe in (False, True)
        )
        print(*keys, f"{without:.0f} MiB, probed {probed:.0f}: {(probed - without) / COPY_MIB:.1f} copies more")


def accumulation(scratch: Path) -> None:
    """A tiny model with 200 tensors, and ever more micro-batches of 2 examples."""
    for steps in (4, 32, 128):
        keys = [f"task={HERE}/workload.py:many_tensors", f"accum_steps={steps}", f"effective_batch={2 * steps}"]
        print(
            f"accum_steps={steps}: {_cell(scratch, *WORKLOAD, *keys, 'steps=4', 'reference=none')[0].rank_mib:.0f} MiB"
        )


def causal_lm(scratch: Path) -> None:
    """examples/causal_lm.py (distilgpt2) on 2 ranks. A second sweep adds the reference, and so the verdict."""
    example = [*SWEEPGRAD, "-m", f"task={HERE.parent}/examples/causal_lm.py", "device=cpu", "world_size=2"]
    example += ["accum_steps=2", "effective_batch=8", "steps=5"]
    for parallel in ("ddp", "fsdp"):
        for probe in (False, True):
            timed, cell = _cell(scratch, *example, f"parallel={parallel}", f"probe={probe}", "reference=none")
            print(
                f"parallel={parallel} probe={probe}: {timed.seconds:.0f} s, {timed.rank_mib:.0f} MiB; an update takes "
                f"{8 / cell['samples_per_second']:.2f} s and {cell['peak_memory_bytes'] / 2**20:.0f} MiB of tensors"
            )
        timed, cell = _cell(scratch, *example, f"parallel={parallel}")
        print(f"with its reference: {cell['verdict']} in {timed.seconds:.0f} s", *cell["unjudged"], *cell["notes"])


if __name__ == "__main__":
    run_parts(__doc__, probes, accumulation, causal_lm)
