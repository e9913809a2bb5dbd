"""What all launchers share: options in front of the script, which give a number of ranks. No launcher is imported."""

from collections.abc import Callable
from dataclasses import dataclass, field

from sweepgrad.errors import BadInput
from sweepgrad.spec import environment, values

SOME_RANKS = 2  # where a command leaves their number to the machine


@dataclass
class Launch:
    words: list[str]  # the script, or -m and a module, and its arguments
    variables: dict[str, str]
    count_gpus: Callable[[], int]
    workdir: str = "."
    ranks: int | None = None  # None for plain python
    ranks_from: str = ""
    nodes: int = 1
    notes: list[str] = field(default_factory=list)

    def one_for_each_gpu(self) -> tuple[int, str]:
        """The ranks on a node, where the command asks for one on each GPU, and where that number came from."""
        if (visible := (environment.current() | self.variables).get("CUDA_VISIBLE_DEVICES", "")) not in ("", "-1"):
            return len(visible.strip(",").split(",")), "one for each GPU in CUDA_VISIBLE_DEVICES"
        if (gpus := self.count_gpus()) >= SOME_RANKS:
            return gpus, "one for each GPU"
        return SOME_RANKS, f"one for each GPU, and {SOME_RANKS} are assumed. Set world_size for another number"


def options(
    launcher: str, words: list[str], switches: str, valued: str, prefixes: tuple[str, ...] = ()
) -> tuple[dict[str, str], list[str]]:
    """A launcher's own options, which end at the script. As in argparse, a name may be cut short."""
    found, known = {}, f"{switches} {valued}".split()
    while words and words[0].startswith("-"):
        (typed, equals, value), words = words[0].partition("="), words[1:]
        if typed == "--":
            break
        name = values.word(typed.lstrip("-"))
        if name not in known and not name.startswith(prefixes):
            if len(longer := [other for other in known if other.startswith(name)]) != 1:
                hint = values.suggestion(name, known) or " Put sweepgrad's options before it, and the script's last."
                raise BadInput(f"{typed} is not an option of {launcher} that sweepgrad knows.{hint}")
            name = longer[0]
        if name not in switches.split() and not equals:
            value, words = "".join(words[:1]), words[1:]
        found[name] = "true" if name in switches.split() else value
    if "no_python" in found:
        raise BadInput(f"{launcher} --no-python starts a program that cannot be watched. Name the Python script.")
    if not words:
        raise BadInput(f"{launcher} was given no script. Put it after the launcher's options, as in train.py.")
    if words[1:2] == ["--"]:  # argparse drops it.
        words = [words[0], *words[2:]]
    return found, ["-m", *words] if found.keys() & {"m", "module"} else words
