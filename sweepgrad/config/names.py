"""The names of all keys, and the one that a user means by what they typed."""

from sweepgrad.errors import BadInput
from sweepgrad.spec import cell, values
from sweepgrad.spec.keys import Key, keys_of
from sweepgrad.spec.launchers import SlurmKeys
from sweepgrad.spec.request import Options

DECLARED: dict[str, Key] = cell.KEYS | keys_of(Options)
NAMES = list(dict.fromkeys([*DECLARED, *(name.partition(".")[0] for name in DECLARED), "experiment"]))
FOLDER, LAUNCHER = "hydra.sweep.dir", "hydra/launcher"
TASK_ARGUMENT, SBATCH_OPTION = "task_args.", "hydra.launcher.additional_parameters."  # Any name may follow these.
VARIABLES = ("hydra.job.env_set.", "hydra.launcher.env_set.")  # and these

_TEXT = {name: key.text for name, key in DECLARED.items()}
_TEXT |= {f"hydra.launcher.{name}": key.text for name, key in keys_of(SlurmKeys).items()}
FREE_TEXT = [name for name, text in _TEXT.items() if text == "list"]
# Commas are text in these, and so is what looks like a number.
ONE_TEXT = [FOLDER, "hydra.run.dir", *(name for name, text in _TEXT.items() if text == "one")]


def clean_key(typed: str, line: str) -> str:
    """The key's own spelling. `line` is the key with its value, for the refusal if there is no such key."""
    for start in (TASK_ARGUMENT, SBATCH_OPTION, *VARIABLES):
        if typed.lower().startswith(start):
            return start + typed[len(start) :]
    if typed.lower() == "hydra.launcher":
        return LAUNCHER
    if typed.lower().startswith(("hydra.", "hydra/")):
        return typed.lower()
    if (word := values.word(typed)) in NAMES:
        return word
    meant = next((name for name, key in DECLARED.items() if word in key.also_called), word)
    hint = values.suggestion(meant, NAMES) or " `sweepgrad --help` lists the keys."
    raise BadInput(f"{line}: there is no key {typed}.{hint}")
