"""The command line: a sweep through Hydra, and the commands that work on a sweep's folder."""

import argparse
import errno
import os
import shlex
import signal
import sys
from typing import NoReturn

from sweepgrad.errors import BadInput
from sweepgrad.spec.values import as_override
from sweepgrad.spec.version import VERSION

HELP = """\
sweepgrad: does your model train the same with DDP, accumulation, AMP and clipping as in one process?

usage: sweepgrad [-m] KEY=VALUE[,VALUE...] ...     run a sweep; -m allows lists of values
       sweepgrad audit [OPTIONS] train.py ARGS     check one layout of your own script (audit --help)
       sweepgrad status|cancel|report|sync DIR     watch, stop, redraw or publish a sweep

  sweepgrad experiment=tour
  sweepgrad -m task=my_task.py world_size=1,2,4 accum_steps=1,4 amp=fp32,bf16,fp16
  sweepgrad -m 'script="train.py --batch {{micro_batch}} --accum {{accum_steps}}"' world_size=1,2 accum_steps=1,4

keys, with the default first:
  task             text, digits, file.py, file.py:function, package.module:function (+task_args.NAME=)
  script, watch    your own command line in place of a task; the name of a number that it prints
  world_size       1, or more ranks          accum_steps   1, or more micro-batches per update
  amp              fp32, bf16, fp16          sync          last, every, never
  clip             after_sync, none, each_micro, each_micro_growing, before_sync, each_bucket,
                   before_unscale            max_norm      1.0
  loss_norm        count, mean_of_means, undivided, divided_twice
  metrics          gathered, rank_local, padded
  effective_batch  64                        micro_batch   derived; if set, it is kept
  steps 100, epochs, eval_every 25, seed 0, lr, warmup_steps 0, probe true, save_weights false
  optimizer        auto, adamw, adam, sgd    schedule      constant, linear, cosine
  device           auto, cpu, cuda           strict        false; true exits with 3 unless all is equivalent
  hang_timeout_s   600                       checkpoint_every_s  600
  wandb.mode       auto, online, offline, disabled         wandb.project, wandb.entity
  hydra/launcher   local, slurm (hydra.launcher.partition, .ranks_per_node, ...)
  hydra.sweep.dir  the sweep's folder; running into the same folder again resumes
  experiment       {experiments}

options:
  --dry-run        print the cells, the jobs and their sbatch scripts (dry_run=true)
  --detach         submit to Slurm and return (detach=true)
  --cfg job|hydra|all [--resolve]    print the composed config
  --config-dir DIR                   also look for DIR/experiment/NAME.yaml
  --version

exit status: 0 every cell ran, 1 a cell failed, 2 bad input, 3 strict=true and a cell is not equivalent
"""
COMMANDS = {
    "status": "Show a sweep's table as it stands.",
    "cancel": "End a sweep's jobs, and no others.",
    "report": "Write a sweep's report.html, summary.md and results.json again.",
    "sync": "Publish a sweep to W&B, with its view.",
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message}. See `{self.prog} --help`.")


def main() -> int:
    for number in (signal.SIGINT, signal.SIGTERM):  # A shell ignores SIGINT for a command started with &.
        signal.signal(number, signal.default_int_handler)
    try:
        return _dispatch(sys.argv[1:])
    except BadInput as error:
        print(
            f"sweepgrad: {''.join(c if c.isprintable() or c == chr(10) else '?' for c in str(error))}", file=sys.stderr
        )
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 1
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.ENAMETOOLONG):
            raise
        print(
            f"sweepgrad: {error}. Finished cells are kept: mend that, and run the same command again.", file=sys.stderr
        )
        return 1


def _dispatch(arguments: list[str]) -> int:
    command = arguments[0].lower() if arguments else ""
    if command in COMMANDS:
        from sweepgrad.cli import commands

        parser = Parser(prog=f"sweepgrad {command}", description=COMMANDS[command])
        parser.add_argument("folder", metavar="DIR", help="the sweep's folder")
        if command == "sync":
            parser.add_argument("--project", help="default: the sweep's wandb.project")
            parser.add_argument("--entity", help="default: the sweep's wandb.entity")
        return getattr(commands, command)(**vars(parser.parse_args(arguments[1:])))
    return _sweep(_audit_overrides(arguments[1:]) if command == "audit" else arguments)


def _sweep(arguments: list[str]) -> int:
    parser = Parser(prog="sweepgrad", add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*")
    for names in (["-m", "--multirun"], ["-h", "--help"], ["--version"], ["--dry-run"], ["--detach"], ["--resolve"]):
        parser.add_argument(*names, action="store_true")
    parser.add_argument("-c", "--cfg", type=str.lower, choices=["job", "hydra", "all"])
    parser.add_argument("-cd", "--config-dir")
    given = parser.parse_intermixed_args(arguments)
    if given.version:
        print(f"sweepgrad {VERSION}")
        return 0

    from sweepgrad.config.compose import CONF, Composer

    if given.help:
        names = sorted(path.stem for path in (CONF / "experiment").glob("*.yaml"))
        rows = (", ".join(names[start : start + 3]) for start in range(0, len(names), 3))
        print(HELP.format(experiments=(",\n" + " " * 19).join(rows)), end="")
        return 0
    overrides = given.overrides + ["dry_run=true"] * given.dry_run + ["detach=true"] * given.detach
    composer = Composer(overrides, given.multirun, given.config_dir)
    if given.cfg:
        print(composer.show(given.cfg, given.resolve), end="")
        return 0
    return composer.run()


def _audit_overrides(arguments: list[str]) -> list[str]:
    parser = Parser(
        prog="sweepgrad audit",
        usage="%(prog)s [OPTIONS] (SCRIPT.py | -m MODULE) [ARGUMENTS ...]",
        description="Check one layout of your own training script, unmodified. Put {micro_batch}, {accum_steps} or "
        "{amp} among its arguments, and it is also compared with its single-process twin.",
        allow_abbrev=False,
    )
    keys = {
        "world_size": "ranks (default 1)",
        "accum_steps": "fills {accum_steps} (default 1)",
        "effective_batch": "examples per update; {micro_batch} follows from it (default 64)",
        "micro_batch": "fills {micro_batch}, whatever the effective batch",
        "amp": "fills {amp}: fp32, bf16 or fp16",
        "steps": "stop after this many updates (default 100)",
        "watch": "the name of a number that the script prints, to compare with the twin's",
        "device": "auto, cpu or cuda",
    }
    for key, meaning in keys.items():
        parser.add_argument(f"--{key.replace('_', '-')}", metavar="VALUE", help=meaning)
    parser.add_argument("--dir", help="the sweep's folder")
    parser.add_argument("--strict", action="store_true", help="exit with 3 unless the verdict is equivalent")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="any other key of a sweep")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module to run, and its arguments")
    parser.add_argument("script", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    given = parser.parse_args(arguments)
    words = ["-m", *given.module, *given.script] if given.module else given.script[given.script[:1] == ["--"] :]
    if not words:
        parser.error("name the script, as in `sweepgrad audit --world-size 2 train.py --batch 8`")
    # shlex would quote a placeholder's braces; they need none here.
    script = " ".join(
        word if shlex.quote(word.replace("{", "a").replace("}", "a"))[0] != "'" else shlex.quote(word) for word in words
    )
    chosen = {key: getattr(given, key) for key in keys} | {"hydra.sweep.dir": given.dir, "strict": given.strict or None}
    return [f"script={as_override(script)}", *(f"{k}={v}" for k, v in chosen.items() if v is not None), *given.set]
