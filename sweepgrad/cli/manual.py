"""`sweepgrad --help`. Its keys are written from their declarations in spec/."""

import textwrap
from collections.abc import Iterable, Iterator, Mapping

from sweepgrad.spec.cell import KEYS
from sweepgrad.spec.keys import Key, keys_of
from sweepgrad.spec.launchers import LAUNCHERS
from sweepgrad.spec.request import Options

WIDTH, INDENT = 100, 26
TEMPLATE = """\
sweepgrad: does your model train the same with DDP, accumulation, AMP and clipping as in one process?

usage: sweepgrad [-m] KEY=VALUE[,VALUE...] ...     run a sweep; -m allows lists of values
       sweepgrad audit [OPTIONS] COMMAND           check the command that you train with (audit --help)
       sweepgrad doctor [hydra/launcher=slurm]     is this machine, or this cluster, ready?
       sweepgrad status|cancel|report|sync DIR     watch, stop, redraw or publish a sweep
       sweepgrad logs DIR [CELL] [-f]              show or follow what its ranks print

  sweepgrad experiment=tour
  sweepgrad audit torchrun --nproc_per_node 8 train.py --batch_size 8
  sweepgrad -m task=my_task.py world_size=1,2,4 accum_steps=1,4 amp=fp32,bf16,fp16
  sweepgrad -m 'script="train.py --batch {{micro_batch}} --accum {{accum_steps}}"' world_size=1,2 accum_steps=1,4

keys of a cell, with their defaults:
{cell}

keys of the whole sweep:
{sweep}

options:
  --dry-run               print the cells, the jobs and their sbatch and srun lines (dry_run=true)
  --detach                submit to Slurm and return (detach=true)
  --cfg job|hydra|all     print the composed config; add --resolve to fill in ${{...}}
  --config-dir DIR        also look for DIR/experiment/NAME.yaml and DIR/hydra/launcher/NAME.yaml
  --version

exit status: 0 every cell ran, 1 a cell failed, 2 bad input, 3 strict=true and a cell is not equivalent
"""


def text(experiments: Iterable[str]) -> str:
    of_launchers = " ".join(f"For {name}: {', '.join(keys_of(keys))}." for name, keys in LAUNCHERS.items())
    sweep = [
        _row("experiment", f"A ready grid: {', '.join(experiments)}."),
        _row("hydra.sweep.dir", "The sweep's folder; unset, sweeps/DATE_TIME. Running into it again resumes."),
        *_rows(keys_of(Options)),
        _row("hydra/launcher=local", f"Where the jobs run. Values: {', '.join(LAUNCHERS)}, or your site's."),
        _row("hydra.launcher.KEY", of_launchers),
    ]
    return TEMPLATE.format(cell="\n".join(_rows(KEYS)), sweep="\n".join(sweep))


def _rows(keys: Mapping[str, Key]) -> Iterator[str]:
    for name, key in keys.items():
        sound = [choice for choice in key.choices if choice not in key.faults]
        listed = f" Values: {', '.join(sound)}." if len(sound) > 1 else ""
        yield _row(name if key.default in (None, {}) else f"{name}={key.shown_default}", key.help + listed)
        if key.faults:
            yield _row("", f"Wrong on purpose: {', '.join(key.faults)}.")


def _row(name: str, meaning: str) -> str:
    first = f"  {name} ".ljust(INDENT)
    return textwrap.fill(meaning.replace("`", ""), WIDTH, initial_indent=first, subsequent_indent=" " * INDENT)
