"""The user's own command, in another layout."""

import shlex

from sweepgrad.command.command import Command
from sweepgrad.spec import launch, values
from sweepgrad.spec.cell import Cell

# Each launcher's option for the ranks, if it is not torchrun's, and the options that it then no longer takes
RANKS = {"accelerate": "num_processes", "accelerate-launch": "num_processes", "deepspeed": "num_gpus"}
IN_THEIR_PLACE = ("nnodes", "num_machines", "num_nodes", "include", "i")
OF_ACCELERATE = ("mixed_precision", "gradient_accumulation_steps")  # Its options become variables of these names.


def in_the_layout_of(cell: Cell, pasted: Cell, ranks: int) -> str:
    """`cell` is what `pasted` was read as, in a layout on one node. As it was typed, it has that many `ranks`."""
    before = Command(pasted, lambda: ranks)
    typed, own = pasted.words(), [word for word in cell.command() if word != "--local-rank=0"]
    own = own[1:] if own[0] == "-m" else own
    variables, rest = launch.split_variables(typed[: typed.index(own[0])])
    now = cell.variables()
    variables = {name: now.get(name, value) for name, value in variables.items() if name != launch.UNSET}
    if name := launch.program(typed)[0]:
        rest = _with_an_option(rest, RANKS.get(name, "nproc_per_node"), str(cell.world_size))
        for option in IN_THEIR_PLACE:
            rest = _with_an_option(rest, option, None)
        rest = [word for word in rest if cell.world_size > 1 or values.word(word) != "__multi_gpu"]
        for option in OF_ACCELERATE:
            if (value := now.get(variable := f"ACCELERATE_{option.upper()}")) != before.launch.variables.get(variable):
                rest = _with_an_option(rest, option, value)
    elif ranks != cell.world_size:  # It starts them itself.
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(cell.world_size)))
    words = [
        *(f"{name}={shlex.quote(value)}" for name, value in variables.items()),
        shlex.join([*(rest or ["python"]), *own]),
    ]
    return " ".join([f"cd {shlex.quote(cell.workdir)} &&", *words] if cell.workdir else words)


def _with_an_option(words: list[str], name: str, value: str | None) -> list[str]:
    """In the spelling that it was typed in. None takes it out."""
    for place, word in enumerate(words):
        typed, equals, _ = word.partition("=")
        if word.startswith("-") and values.word(typed.lstrip("-")) == name:
            new = [] if value is None else [f"{typed}={value}"] if equals else [typed, value]
            return [*words[:place], *new, *words[place + (1 if equals else 2) :]]
    end = len(words) - (words[-1] in ("-m", "--module", "--"))
    return words if value is None else [*words[:end], f"--{name}={value}", *words[end:]]
