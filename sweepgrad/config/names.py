"""The names of all keys, and the one that a user means by what they typed."""

from collections.abc import Iterable
from typing import Any

from sweepgrad.errors import BadInput
from sweepgrad.spec import cell, values
from sweepgrad.spec.keys import Key, keys_of
from sweepgrad.spec.launchers import SlurmKeys
from sweepgrad.spec.request import Options

DECLARED: dict[str, Key] = cell.KEYS | keys_of(Options)
NAMES = list(dict.fromkeys([*DECLARED, *(name.partition(".")[0] for name in DECLARED), "experiment"]))
FOLDER, LAUNCHER, SWEEPER, PARAMS = "hydra.sweep.dir", "hydra/launcher", "hydra/sweeper", "hydra.sweeper.params."
TASK_ARGUMENT, SBATCH_OPTION = "task_args.", "hydra.launcher.additional_parameters."  # Any name may follow these.
SCRIPT_ARGUMENT = "script_args."  # and this
ARGUMENTS = (TASK_ARGUMENT, SCRIPT_ARGUMENT)
VARIABLES = ("hydra.job.env_set.", "hydra.launcher.env_set.")  # and these

_TEXT = {name: key.text for name, key in DECLARED.items()}
_TEXT |= {f"hydra.launcher.{name}": key.text for name, key in keys_of(SlurmKeys).items()}
FREE_TEXT = [name for name, text in _TEXT.items() if text == "list"]
# Commas are text in these, and so is what looks like a number.
ONE_TEXT = [FOLDER, "hydra.run.dir", *(name for name, text in _TEXT.items() if text == "one")]
WITH_A_LIST = (
    "pair",
    "exclude",
    "baseline",
    "watch",
    "wandb.tags",
)  # A list of theirs is one value, and never an axis.


def clean_key(typed: str) -> str:
    """The key's own spelling. A name that is not sweepgrad's stays as typed: the user's config may have it."""
    for start in (*ARGUMENTS, SBATCH_OPTION, PARAMS, *VARIABLES):
        if typed.lower().startswith(start):
            return start + typed[len(start) :]
    if typed.lower() in ("hydra.launcher", "hydra.sweeper"):
        return typed.lower().replace(".", "/")
    if typed.lower().startswith(("hydra.", "hydra/")):
        return typed.lower()
    return values.word(typed) if values.word(typed) in NAMES else typed


def no_such_key(typed: str, given: list[Any], others: Iterable[str] = ()) -> BadInput:
    word = values.word(typed)
    meant = next((name for name, key in DECLARED.items() if word in key.also_called), word)
    hint = values.suggestion(meant, [*NAMES, *others]) or " `sweepgrad --help` lists the keys."
    line = f"{typed}={','.join(map(values.show, given))}"
    return BadInput(
        f"{line}: there is no key {typed}.{hint} A task's own arguments go in task_args, and a script's in script_args."
    )
