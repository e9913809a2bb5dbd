"""Note the whole numbers that a script's parser came out with, and the flags that would set them."""

import argparse
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from sweepgrad.ledger import Seen
from sweepgrad.measure.importing import when_imported
from sweepgrad.measure.patching import wrap

Call = Callable[..., Any]
LEFT_TO_THE_SCRIPT = -1
DEEPEST = 3  # dataclasses within dataclasses


class Options:
    def __init__(self, fact: Callable[..., None]) -> None:
        self.fact = fact
        wrap(argparse.ArgumentParser, "parse_known_args", self._of_argparse)
        when_imported("tyro", lambda tyro: wrap(tyro, "cli", self._of_tyro))
        when_imported("jsonargparse", lambda module: wrap(module.ArgumentParser, "parse_args", self._of_jsonargparse))

    def _note(self, name: str, flags: list[str], value: object, comes_last: bool) -> None:
        if type(value) is int and (value > 0 or value == LEFT_TO_THE_SCRIPT):
            self.fact(Seen.OPTION, [name, flags, value, comes_last])

    def _of_argparse(self, original: Call, parser: Any, *args: Any, **kwargs: Any) -> Any:
        parsed, rest = original(parser, *args, **kwargs)
        of_a_subcommand = " " in parser.prog.partition(" -m ")[2 if " -m " in parser.prog else 0]
        for action in parser._actions:
            self._note(action.dest, action.option_strings, getattr(parsed, action.dest, None), of_a_subcommand)
        return parsed, rest

    def _of_tyro(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        parsed = original(*args, **kwargs)
        for name, value in _fields(parsed, DEEPEST):
            self._note(name, [f"--{name.replace('_', '-')}", f"--{name}"], value, comes_last=True)
        return parsed

    def _of_jsonargparse(self, original: Call, parser: Any, *args: Any, **kwargs: Any) -> Any:
        parsed = original(parser, *args, **kwargs)
        if not hasattr(parser, "parent_parser"):
            own = parsed.get(parsed.get("subcommand") or "", parsed) if "subcommand" in parsed else parsed
            for name, value in own.items():
                self._note(name, [f"--{name}"], value, comes_last=True)
        return parsed


def _fields(settings: Any, depth: int) -> Iterator[tuple[str, Any]]:
    if depth and dataclasses.is_dataclass(settings):
        for field in dataclasses.fields(settings):
            value = getattr(settings, field.name, None)
            yield field.name, value
            yield from ((f"{field.name}.{name}", inner) for name, inner in _fields(value, depth - 1))
