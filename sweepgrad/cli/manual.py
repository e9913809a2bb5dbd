"""`sweepgrad --help`. Its keys are written from their declarations in spec/."""

import re
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path

from sweepgrad.config import files
from sweepgrad.config.configs import Configs
from sweepgrad.spec.cell import KEYS
from sweepgrad.spec.keys import Key, keys_of
from sweepgrad.spec.launchers import LAUNCHERS
from sweepgrad.spec.request import Options
from sweepgrad.spec.values import printable

WIDTH, INDENT = 100, 26
TEMPLATE = """\
sweepgrad: does your model train the same with DDP, accumulation, AMP and clipping as in one process?

usage: sweepgrad [-m] KEY=VALUE[,VALUE...] ...     run a sweep; -m allows lists of values
       sweepgrad audit [OPTIONS] COMMAND           check the command that you train with (audit --help)
       sweepgrad tune task=FILE.py [KEY=VALUE ...] the fastest layout that trains the same (tune --help)
       sweepgrad doctor [hydra/launcher=slurm]     is this machine, or this cluster, ready?
       sweepgrad status|cancel|report|sync DIR     watch, stop, redraw or publish a sweep
       sweepgrad logs DIR [CELL] [-f]              show or follow what its ranks print
       sweepgrad compare A B                       what changed between two sweeps or commits

  sweepgrad experiment=tour
  sweepgrad audit torchrun --nproc_per_node 8 train.py --batch_size 8
  sweepgrad -m task=my_task.py world_size=1,2,4 accum_steps=1,4 amp=fp32,bf16,fp16
  sweepgrad -m --config-dir conf --config-name train model=small,large seed=0,1,2 best_by=accuracy
  sweepgrad -m 'script="train.py --batch {{micro_batch}} --accum {{accum_steps}}"' world_size=1,2 accum_steps=1,4

keys of a cell, with their defaults:
{cell}

keys of the whole sweep:
{sweep}

experiments, as in experiment=NAME:
{experiments}
{groups}
options:
  --dry-run               print the cells, the jobs and their sbatch and srun lines (dry_run=true)
  --detach                submit to Slurm and return (detach=true)
  --cfg job|hydra|all     print the composed config; --resolve fills in ${{...}}, -p KEY picks a part
  --config-dir DIR        your groups, experiment/ and hydra/launcher/; also --config-path
  --config-name NAME      start from DIR/NAME.yaml; unset, from DIR/config.yaml if there is one
  --info [TOPIC]          how Hydra composed it: defaults, defaults-tree, config, searchpath, plugins
  -sc install=bash        tab completion, with eval "$(sweepgrad -sc install=bash)"; or zsh, or fish
  --version

exit status: 0 every cell ran, 1 a cell failed, 2 bad input, 3 strict=true and a cell is not equivalent,
130 interrupted
"""
TUNE = """\
usage: sweepgrad tune task=FILE.py [KEY=VALUE[,VALUE...] ...] [--config-dir DIR] [--dry-run]
       sweepgrad tune [--dir DIR] [--set KEY=VALUE] COMMAND

Finds the fastest layout that trains as one process does, at a fixed effective_batch. It times
layouts briefly, drops the slow and the too large, and verifies the leaders in a sweep. For a script
it takes the options of `audit`, searches the first three keys below, and answers with your command.

  sweepgrad tune torchrun --nproc_per_node 2 train.py --batch_size 8
  sweepgrad tune task=text
  sweepgrad tune task=my_task.py effective_batch=512 memory_limit=12GiB
  sweepgrad tune task=my_task.py world_size=4,8,16 amp=bf16 compile=false hydra/launcher=slurm

One value pins a key below, and several are its candidates. If it is not set, these are tried:
  world_size              1, 2, 4, ... up to the GPUs, the cores, or Slurm's ranks_per_node
  accum_steps             the fewest that fit, and more while that is faster; or set micro_batch
  amp                     fp32, bf16, fp16
  sync                    last, every
  parallel                ddp, fsdp
  compile                 true, on the leader

  memory_limit            The most that a rank's tensors may take, as in 12GiB. Unset, whatever fits.
  steps=100               The updates for which each leader is verified and timed.
  hydra.sweep.dir         Running into it again resumes, and `sweepgrad report DIR` shows the answer.

Any other key or config group of `sweepgrad --help` takes one value.

exit status: 0 a layout was found, 1 none was (3 with strict=true), 2 bad input
"""
DEEPEST_GROUP = 3  # levels that are listed, since the config folder may be a whole project's


def text(configs: Configs) -> str:
    of_launchers = " ".join(f"For {name}: {', '.join(keys_of(keys))}." for name, keys in LAUNCHERS.items())
    sweep = [
        _row("hydra.sweep.dir", "The sweep's folder; unset, sweeps/DATE_TIME. Running into it again resumes."),
        *_rows(keys_of(Options)),
        _row("hydra/launcher=local", f"Where the jobs run. Values: {', '.join(LAUNCHERS)}, or your site's."),
        _row("hydra.launcher.KEY", of_launchers),
        _row(
            "hydra/sweeper=grid", "`grid` and `basic` run every combination. `optuna` draws values to improve best_by."
        ),
    ]
    ready = [_row(name, _question(path)) for name, path in files.experiments(configs.folders).items()]
    groups = "".join(f"{_row(group, ', '.join(configs.options(group)))}\n" for group in _groups(configs))
    return TEMPLATE.format(
        cell="\n".join(_rows(KEYS)),
        sweep="\n".join(sweep),
        experiments="\n".join(ready),
        groups=groups and f"\nyour config groups:\n{groups}",
    )


def _question(experiment: Path) -> str:
    comment = re.search(r"^# *(?!@| )(.+)", files.text(experiment), re.MULTILINE)
    return printable(str(files.read_global(experiment).get("question") or (comment[1].strip() if comment else "-")))


def _groups(configs: Configs, parent: str = "") -> Iterator[str]:
    for group in configs.subgroups(parent):
        parts = group.split("/")
        if parts[0] in ("hydra", "experiment"):
            continue
        if configs.options(group):
            yield group
        if len(parts) < DEEPEST_GROUP:
            yield from _groups(configs, group)


def _rows(keys: Mapping[str, Key]) -> Iterator[str]:
    for name, key in keys.items():
        right = [choice for choice in key.choices if choice not in key.faults]
        listed = f" Values: {', '.join(right)}." if len(right) > 1 else ""
        yield _row(name if key.default in (None, {}) else f"{name}={key.shown_default}", key.help + listed)
        for fault, what in key.faults.items():
            yield _row(f"  {fault}", f"WRONG ON PURPOSE: {what}.")


def _row(name: str, meaning: str) -> str:
    first = f"  {name} ".ljust(INDENT)
    return textwrap.fill(meaning.replace("`", ""), WIDTH, initial_indent=first, subsequent_indent=" " * INDENT)
