"""A pasted command without its launcher, and how to put placeholders into it."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace

from sweepgrad.command.launch_accelerate import accelerate
from sweepgrad.command.launch_deepspeed import deepspeed
from sweepgrad.command.launch_torchrun import torchrun
from sweepgrad.command.launcher import Launch
from sweepgrad.command.settings import Setting
from sweepgrad.errors import BadInput
from sweepgrad.spec import launch, placeholders
from sweepgrad.spec.cell import PLACEHOLDERS, Cell

READERS = {"accelerate": accelerate, "accelerate-launch": accelerate, "deepspeed": deepspeed}


class Command:
    def __init__(self, cell: Cell, count_gpus: Callable[[], int]) -> None:
        """Raises BadInput for a launcher that cannot be followed."""
        typed, self.is_shrunk = cell.words(), bool(cell.shrunk)
        variables, (name, words) = launch.split_variables(typed)[0], launch.program(typed)
        if name in launch.REFUSED:
            raise BadInput(
                f"sweepgrad starts the ranks itself, and cannot follow {name}. If the script also runs under torchrun, "
                "give it with --world-size N."
            )
        self.launch = Launch(words, variables, count_gpus, cell.workdir or ".")
        if name:
            READERS.get(name, torchrun)(name, self.launch)
        self.words = [*(f"{name}={value}" for name, value in self.launch.variables.items()), *self.launch.words]
        self.first_argument = len(self.launch.variables) + (2 if self.launch.words[:1] == ["-m"] else 1)
        self.words = list(map(_with_its_own_braces, self.words))

    def without_fsdp(self) -> dict[Setting, str]:
        """Accelerate does not shard in one process, and fails if it is told to."""
        name = "ACCELERATE_USE_FSDP"
        places = (place for place, word in enumerate(self.words) if word == f"{name}=true")
        text = "{world_size:1=false:*=true}"
        return {Setting("ranks", "command", f"{name}=", "true", f"{name}=", place): text for place in places}

    def put_into(self, cell: Cell, changes: Mapping[Setting, str]) -> Cell:
        """`cell`, running this command with that text in the place of each setting's value."""
        words, rewrites = list(self.words), cell.words("rewrite")
        for setting, text in sorted(changes.items(), key=lambda item: (item[0].origin != "command", -item[0].word)):
            if setting.origin == "command":
                words[setting.word] = setting.before + text
            elif setting.origin == "default":
                words.insert(setting.word, setting.before + text)
            elif not any(word.startswith(setting.before) and "{" in word for word in rewrites):
                rewrites = [*(word for word in rewrites if not word.startswith(setting.before)), setting.before + text]
        return replace(cell, script=placeholders.join(words), rewrite=placeholders.join(rewrites) or None, infer="auto")


def _with_its_own_braces(word: str) -> str:
    """`ckpt-{epoch}.pt` is the script's own. A whole value such as `{batch}` is a placeholder that was mistyped."""
    return (
        word if re.fullmatch(r"(.*=)?\{\w+\}", word) and "${" not in word else placeholders.escape(word, PLACEHOLDERS)
    )
