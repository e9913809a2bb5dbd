"""`sweepgrad audit`: a shorter way to type a sweep that has one cell, which is a script."""

import argparse
import os

from sweepgrad.cli.parser import Parser
from sweepgrad.spec import pasting, placeholders
from sweepgrad.spec.cell import INFERRED, KEYS
from sweepgrad.spec.values import as_override, word

KEYS_WITH_A_FLAG = (
    "world_size",
    "accum_steps",
    "effective_batch",
    "micro_batch",
    "amp",
    "steps",
    "watch",
    "device",
    "launch",
    "size",
)
COMMANDS = {"against": "'COMMAND'", "resume_with": "'WORDS'"}  # keys whose value is a command line, or a part of one
HYDRA_FLAGS = "-cd --config-dir -cp --config-path -cn --config-name -c --cfg -p --package -i --info -sc".split()  # noqa: SIM905
OWN_FLAGS = [
    f"--{name.replace('_', '-')}" for name in (*KEYS_WITH_A_FLAG, *COMMANDS, "dir", "strict", "dry_run", "set")
]


def overrides(arguments: list[str], command: str = "audit") -> list[str]:
    parser = Parser(
        prog=f"sweepgrad {command}",
        usage="%(prog)s [OPTIONS] [LAUNCHER ...] (SCRIPT.py | -m MODULE) [ARGUMENTS ...]",
        description="Check one layout of your own training script, unmodified. Paste the command that you run: "
        "torchrun, accelerate launch, python, a shell script or sbatch. Its layout is read from it, unless an option "
        "here sets another, and it is compared with its twin: the same script in one process. "
        "Where that reading fails, put {micro_batch}, {accum_steps} or {amp} among its arguments.",
        allow_abbrev=False,
    )
    for name in KEYS_WITH_A_FLAG:
        default = "as the command has it" if name in INFERRED else KEYS[name].shown_default
        meaning = f"{KEYS[name].help.replace('`', '')} Default: {default}."
        parser.add_argument(f"--{name.replace('_', '-')}", metavar="VALUE", help=meaning)
    for name, metavar in COMMANDS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", metavar=metavar, help=KEYS[name].help.replace("`", ""))
    parser.add_argument("--dir", help="The sweep's folder.")
    parser.add_argument("--strict", action="store_true", help="Exit with 3 unless the verdict is equivalent.")
    parser.add_argument("--dry-run", action="store_true", help="Only print what would run.")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="Any other key of a sweep.")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="A module to run, and its arguments.")
    parser.add_argument("script", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    given = parser.parse_args(_with_flags_as_words(arguments))
    if given.module:
        words = ["-m", *given.module, *given.script]
    else:
        words = given.script[1:] if given.script[:1] == ["--"] else given.script
    words = pasting.tidy_words(words)
    if not words:
        parser.error(f"name the script, as in `sweepgrad {command} torchrun --nproc_per_node 2 train.py --batch 8`")
    chosen = {name: getattr(given, name) for name in KEYS_WITH_A_FLAG}
    chosen |= {name: as_override(text) for name in COMMANDS if (text := getattr(given, name)) is not None}
    chosen |= {"hydra.sweep.dir": given.dir, "strict": given.strict or None, "dry_run": given.dry_run or None}
    lines = [*(f"{key}={value}" for key, value in chosen.items() if value is not None), *given.set]
    typed = {word(line.lstrip("+").partition("=")[0]) for line in lines}
    if "infer" not in typed:
        lines.append(f"infer={'+'.join(key for key in INFERRED if key not in typed) or 'flags'}")
    is_quoted_whole = len(words) == 1 and " " in words[0] and not os.path.exists(words[0])
    return [f"script={as_override(words[0] if is_quoted_whole else placeholders.join(words))}", *lines]


def holds_a_command(arguments: list[str]) -> bool:
    """In place of overrides and Hydra's options, as `tune` may be given either."""
    pairs = zip(["", *arguments], arguments, strict=False)
    return any(
        " " in own.partition("=")[0] or not (earlier in HYDRA_FLAGS or "=" in own or own.startswith(("-", "~")))
        for earlier, own in pairs
    )


def _with_flags_as_words(arguments: list[str]) -> list[str]:
    """argparse would take the second word of `--resume-with --resume` for an option of its own."""
    if "--resume-with" not in arguments[:-1]:
        return arguments
    place = arguments.index("--resume-with")
    words, earlier = arguments[place + 1], arguments[:place]
    is_the_scripts = any(word.endswith(".py") and " " not in word and "=" not in word for word in earlier)
    if is_the_scripts or "-m" in earlier or not words.startswith("-") or words in OWN_FLAGS:
        return arguments
    return [*earlier, f"--resume-with={words}", *arguments[place + 2 :]]
