"""Guess which of a script's flags sets how often it saves. It is only for advice."""

import argparse
import re
import sys
from collections.abc import Callable
from typing import Any

from sweepgrad.measure.patching import wrap

HOW_OFTEN = re.compile(r"step|every|interval|freq|iter|period", re.IGNORECASE)
SAVES = re.compile(r"save|saving|checkpoint|ckpt|snapshot", re.IGNORECASE)
EVALUATES = re.compile(r"(eval|val)\w*?[_-](every|interval|freq)", re.IGNORECASE)  # Many scripts save then.
NOT_HOW_OFTEN = re.compile(r"resume|load|gradient|activation", re.IGNORECASE)


class SavingFlags:
    def __init__(self) -> None:
        self._options: list[str] = []
        self._typed: list[str] = []
        wrap(argparse.ArgumentParser, "parse_known_args", self._parse)

    def _parse(self, original: Callable[..., Any], parser: Any, *args: Any, **kwargs: Any) -> Any:
        self._options += [max(action.option_strings, key=len) for action in parser._actions if action.option_strings]
        return original(parser, *args, **kwargs)

    def look_at(self, variables: dict[str, Any]) -> None:
        """The script's own, while it runs."""
        self._typed = [word.partition("=")[0] for word in sys.argv[1:] if "=" in word or word.startswith("--")]
        self._typed += [name for name, value in variables.items() if type(value) is int]

    def likeliest(self) -> list[str]:
        names = [name for name in (*self._options, *self._typed) if not NOT_HOW_OFTEN.search(name)]
        saving = [name for name in names if SAVES.search(name) and HOW_OFTEN.search(name)]
        return (saving or list(filter(EVALUATES.search, names)))[:1]
