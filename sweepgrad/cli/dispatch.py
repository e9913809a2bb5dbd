"""The command line: choose the command, and turn what goes wrong into one line and an exit status."""

import atexit
import contextlib
import errno
import gc
import os
import signal
import sys
from dataclasses import replace
from typing import TYPE_CHECKING

from sweepgrad.cli import audit
from sweepgrad.cli.parser import Parser
from sweepgrad.driver import head_start
from sweepgrad.errors import BadInput, require_linux
from sweepgrad.spec import values
from sweepgrad.spec.cell import KEYS
from sweepgrad.spec.version import VERSION

if TYPE_CHECKING:
    from sweepgrad.spec.request import Request

# Each is a function in commands.py. Hydra, rich and submitit are imported only by the command that needs them.
FOLDER_COMMANDS = {
    "status": "Show a sweep's table as it stands, with each cell's id, step, latest loss and Slurm job.",
    "logs": "Show what a sweep's ranks and jobs have printed: all of one cell's, or the end of every log.",
    "cancel": "End a sweep's jobs, and no others.",
    "report": "Write a sweep's report.html, summary.md, results.json and results.csv again, and show tune's answer.",
    "sync": "Publish a sweep to W&B, with its view.",
}
COMMANDS = ("audit", "tune", "doctor", "compare", *FOLDER_COMMANDS)
INFO = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")
INTERRUPTED = 128 + signal.SIGINT  # the exit status, as a shell gives it
OBJECTS_PER_COLLECTION = 100_000  # Imports and configs make many objects, and little garbage.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def main() -> int:
    gc.set_threshold(OBJECTS_PER_COLLECTION)
    atexit.register(gc.freeze)  # To collect them all at exit would only keep the user waiting.
    for number in STOP_SIGNALS:  # SIGINT too: a shell ignores it for a command that was started with &.
        signal.signal(number, _stop)
    try:
        return _dispatch(sys.argv[1:])
    except BadInput as error:
        print(f"sweepgrad: {values.printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return INTERRUPTED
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


def _stop(*_: object) -> None:
    """Ending the jobs and writing the report is short, and a second Ctrl-C must not cut it off."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def _dispatch(arguments: list[str]) -> int:
    command = arguments[0].lower() if arguments else ""
    if sys.platform == "win32" and command != "--version":  # It lacks even the modules that read a folder.
        require_linux()
    if command == "doctor":
        return _doctor(arguments[1:])
    if command == "compare":
        from sweepgrad.cli import compare

        return compare.main(arguments[1:])
    if command in FOLDER_COMMANDS:
        return _folder_command(command, arguments[1:])
    if command == "audit":
        return _audit(arguments[1:])
    if command == "tune":
        typed = arguments[1:]
        return _sweep(audit.overrides(typed, command) if audit.holds_a_command(typed) else typed, tune=True)
    if command.isalpha() and command not in KEYS and (hint := values.suggestion(command, COMMANDS)):
        raise BadInput(f"There is no command {arguments[0]}.{hint}")
    return _sweep(arguments)


def _audit(arguments: list[str]) -> int:
    overrides = audit.overrides(arguments)
    with head_start.standing_by() if sys.platform == "linux" else contextlib.nullcontext():
        return _sweep(overrides, is_audit=True)


def _folder_command(command: str, arguments: list[str]) -> int:
    from sweepgrad.cli import commands
    from sweepgrad.folder.store import Store

    parser = Parser(prog=f"sweepgrad {command}", description=FOLDER_COMMANDS[command])
    parser.add_argument("folder", metavar="DIR", help="the sweep's folder")
    if command == "logs":
        parser.add_argument(
            "cell", metavar="CELL", nargs="?", help="an id from `status` or its start, or KEY=VALUE,..."
        )
        parser.add_argument("-f", "--follow", action="store_true", help="go on showing new lines until the cells end")
        parser.add_argument("--rank", type=int, help="only this rank's")
    if command == "report":
        parser.add_argument("--rejudge", action="store_true", help="judge its ledgers again, by this release's rules")
    if command == "sync":
        parser.add_argument("--project", help="default: the sweep's wandb.project")
        parser.add_argument("--entity", help="default: the sweep's wandb.entity")
    given = vars(parser.parse_intermixed_args(arguments))
    return getattr(commands, command)(Store(values.path("DIR", given.pop("folder") or ".")), **given)


def _doctor(arguments: list[str]) -> int:
    parser = Parser(
        prog="sweepgrad doctor",
        description="Find out whether this machine is ready, or with hydra/launcher=slurm this cluster: its GPUs, an "
        "all-reduce, the shared folder, W&B, and a right and a wrong cell. Exits with 1 if it is not.",
        allow_abbrev=False,
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="world_size, device, wandb.* or hydra.*")
    parser.add_argument("-cd", "--config-dir", metavar="DIR", help="holds your site's hydra/launcher/NAME.yaml")
    parser.add_argument("--wait", metavar="SECONDS", default=40, help="for Slurm to start the jobs; default: 40")
    parser.add_argument("--dry-run", action="store_true", help="only print its cells and jobs")
    given = parser.parse_intermixed_args(arguments)
    wait_s = values.positive()("--wait", given.wait)
    require_linux()

    from sweepgrad.cli import doctor
    from sweepgrad.config.compose import Composer
    from sweepgrad.config.files import where

    launchers_only = where({"--config-dir": given.config_dir}, None)._replace(name=None)
    composer = Composer(given.overrides + ["dry_run=true"] * given.dry_run, True, launchers_only)
    if composer.swept:
        raise BadInput(f"{composer.swept[0]}: doctor tries one layout. Give it one value.")
    return composer.run(lambda request: doctor.run(request, wait_s))


def _sweep(arguments: list[str], tune: bool = False, is_audit: bool = False) -> int:
    parser = Parser(prog="sweepgrad tune" if tune else "sweepgrad", add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*")
    switches = ("-m --multirun", "-r --run", "-h --help --hydra-help", "-sc --shell-completion", "--version")
    flags = [
        *(parser.add_argument(*names.split(), action="store_true") for names in switches),
        *(parser.add_argument(name, action="store_true") for name in ("--dry-run", "--detach", "--resolve")),
        *(
            parser.add_argument(*names.split())
            for names in ("-cd --config-dir", "-cp --config-path", "-cn --config-name")
        ),
        parser.add_argument("-c", "--cfg", type=str.lower, choices=["job", "hydra", "all"]),
        parser.add_argument("-p", "--package"),
        parser.add_argument("-i", "--info", type=str.lower, nargs="?", const="all", choices=INFO),
    ]
    given = parser.parse_intermixed_args(arguments)
    if (given.package or given.resolve) and not given.cfg:
        parser.error("--package and --resolve go with --cfg job")
    if given.shell_completion:
        from sweepgrad.cli import completion

        choices = {name: list(flag.choices or ()) for flag in flags for name in flag.option_strings}
        return completion.run(given.overrides, COMMANDS, choices)
    if given.version:
        print(f"sweepgrad {VERSION}")
        return 0

    from sweepgrad.config.compose import Composer
    from sweepgrad.config.configs import at_hand
    from sweepgrad.config.files import where

    configs = where({"--config-path": given.config_path, "--config-dir": given.config_dir}, given.config_name)
    if given.help:
        from sweepgrad.cli import manual

        print(manual.TUNE if tune else manual.text(at_hand(*configs)), end="")
        return 0
    overrides = given.overrides + [f"{key}=true" for key in ("dry_run", "detach") if getattr(given, key)]
    if tune:
        from sweepgrad.tuning import is_left_open

        overrides = [line for line in overrides if not is_left_open(*line.partition("=")[::2])]
    composer = Composer(overrides, given.multirun or tune, configs)
    if given.info:
        print(composer.info(given.info), end="")
        return 0
    if given.cfg:
        print(composer.show(given.cfg, given.package, given.resolve), end="")
        return 0
    if composer.is_optuna and tune:
        raise BadInput(
            "hydra/sweeper=optuna does not go with tune, which picks its own layouts. Use hydra/sweeper=grid."
        )
    if composer.is_optuna:
        from sweepgrad.cli import trials

        return trials.run(composer)
    if is_audit:
        return composer.run(lambda request: _run(replace(request, is_audit=True)))
    return composer.run(_tune if tune else _run)


def _run(request: "Request") -> int:
    from sweepgrad.cli import sweep

    return sweep.run(request)


def _tune(request: "Request") -> int:
    from sweepgrad.cli import tune

    return tune.run(request)
