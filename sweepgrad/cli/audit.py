"""`sweepgrad audit`: a shorter way to type a sweep that has one cell, which is a script."""

import argparse
import shlex

from sweepgrad.cli.parser import Parser
from sweepgrad.spec.cell import KEYS
from sweepgrad.spec.values import as_override

KEYS_WITH_A_FLAG = ("world_size", "accum_steps", "effective_batch", "micro_batch", "amp", "steps", "watch", "device")


def overrides(arguments: list[str]) -> list[str]:
    parser = Parser(
        prog="sweepgrad audit",
        usage="%(prog)s [OPTIONS] (SCRIPT.py | -m MODULE) [ARGUMENTS ...]",
        description="Check one layout of your own training script, unmodified. Put {micro_batch}, {accum_steps} or "
        "{amp} among its arguments, and it is also compared with its twin: the same script in one process.",
        allow_abbrev=False,
    )
    for name in KEYS_WITH_A_FLAG:
        meaning = f"{KEYS[name].help.replace('`', '')} Default: {KEYS[name].shown_default}."
        parser.add_argument(f"--{name.replace('_', '-')}", metavar="VALUE", help=meaning)
    parser.add_argument("--dir", help="The sweep's folder.")
    parser.add_argument("--strict", action="store_true", help="Exit with 3 unless the verdict is equivalent.")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="Any other key of a sweep.")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="A module to run, and its arguments.")
    parser.add_argument("script", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    given = parser.parse_args(arguments)
    if given.module:
        words = ["-m", *given.module, *given.script]
    else:
        words = given.script[1:] if given.script[:1] == ["--"] else given.script
    if not words:
        parser.error("name the script, as in `sweepgrad audit --world-size 2 train.py --batch 8`")
    chosen = {name: getattr(given, name) for name in KEYS_WITH_A_FLAG}
    chosen |= {"hydra.sweep.dir": given.dir, "strict": given.strict or None}
    script = as_override(" ".join(map(_quoted, words)))
    return [f"script={script}", *(f"{key}={value}" for key, value in chosen.items() if value is not None), *given.set]


def _quoted(word: str) -> str:
    """As for a shell, except that a placeholder's braces need no quotes."""
    without_braces = word.replace("{", "a").replace("}", "a")
    return word if shlex.quote(without_braces) == without_braces else shlex.quote(word)
