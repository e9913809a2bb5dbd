"""A flag or key that a script's parser takes."""

from typing import Literal, NamedTuple

Takes = Literal["text", "int", "float", "bool", "override", "list", "on", "off", "on or off"]


class Flag(NamedTuple):
    name: str
    spellings: list[str]  # such as -l and --lr. One of Hydra's keys has none.
    takes: Takes = "text"  # `on` and `off` are switches, which take no value
    choices: list[str] | None = None
    comes_last: bool = True  # It may follow all other words.
