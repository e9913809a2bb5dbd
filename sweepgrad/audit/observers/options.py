"""Note the flags that a script's parser has, the whole numbers that it came out with, and where some values went."""

import argparse
import dataclasses
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from sweepgrad.ledger import Seen
from sweepgrad.ledger.flags import Flag, Takes
from sweepgrad.measure.importing import when_imported
from sweepgrad.measure.patching import wrap
from sweepgrad.spec.values import leaves

Call = Callable[..., Any]
LEFT_TO_THE_SCRIPT = -1
DEEPEST = 3  # dataclasses within dataclasses
TYPES: dict[Any, Takes] = {int: "int", float: "float", bool: "bool"}


class Options:
    def __init__(self, fact: Callable[..., None]) -> None:
        self.fact = fact
        wrap(argparse.ArgumentParser, "parse_known_args", self._of_argparse)
        when_imported("tyro", lambda tyro: wrap(tyro, "cli", self._of_tyro))
        when_imported("jsonargparse", lambda module: wrap(module.ArgumentParser, "parse_args", self._of_jsonargparse))
        when_imported("hydra._internal.hydra", lambda module: wrap(module, "run_job", self._of_hydra))
        wrap(torch.optim.Optimizer, "add_param_group", self._of_a_group)
        for owner, name in (
            (torch, "manual_seed"),
            (torch.random, "manual_seed"),
            (np.random, "seed"),
            (random, "seed"),
        ):
            wrap(owner, name, self._of_a_seed)

    def _note(self, name: str, flags: list[str], value: object, comes_last: bool) -> None:
        if type(value) is int and (value > 0 or value == LEFT_TO_THE_SCRIPT):
            self.fact(Seen.OPTION, [name, flags, value, comes_last])

    def _of_argparse(self, original: Call, parser: Any, *args: Any, **kwargs: Any) -> Any:
        of_a_subcommand = " " in parser.prog.partition(" -m ")[2 if " -m " in parser.prog else 0]
        takes_the_rest = any(action.nargs in (argparse.PARSER, argparse.REMAINDER) for action in parser._actions)
        options = (action for action in parser._actions if action.option_strings and action.dest != "help")
        # First, since it may refuse the command for want of one.
        self.fact(Seen.FLAGS, [_flag(action, comes_last=not takes_the_rest) for action in options])
        parsed, rest = original(parser, *args, **kwargs)
        for action in parser._actions:
            self._note(action.dest, action.option_strings, getattr(parsed, action.dest, None), of_a_subcommand)
        return parsed, rest

    def _of_tyro(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        parsed, flags = original(*args, **kwargs), []
        for name, value in _fields(parsed, DEEPEST):
            spellings = [f"--{name.replace('_', '-')}", f"--{name}"]
            self._note(name, spellings, value, comes_last=True)
            takes: Takes = (
                "on or off" if isinstance(value, bool) else "list" if isinstance(value, list | tuple) else "text"
            )
            flags.append(Flag(name, spellings, takes))
        self.fact(Seen.FLAGS, flags)
        return parsed

    def _of_jsonargparse(self, original: Call, parser: Any, *args: Any, **kwargs: Any) -> Any:
        parsed = original(parser, *args, **kwargs)
        if not hasattr(parser, "parent_parser"):
            own = parsed.get(parsed.get("subcommand") or "", parsed) if "subcommand" in parsed else parsed
            for name, value in own.items():
                self._note(name, [f"--{name}"], value, comes_last=True)
            self.fact(Seen.FLAGS, [Flag(name, [f"--{name}"]) for name, _ in own.items()])
        return parsed

    def _of_hydra(self, original: Call, *args: Any, config: Any, **kwargs: Any) -> Any:
        from omegaconf import OmegaConf

        settings: Any = OmegaConf.to_container(config)
        names = [*settings.pop("hydra")["runtime"]["choices"], *leaves(settings)]
        self.fact(Seen.FLAGS, [Flag(name, [], "override") for name in names if not name.startswith("hydra/")])
        return original(*args, config=config, **kwargs)

    def _of_a_group(self, original: Call, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        for key in ("lr", "weight_decay"):
            if (value := optimizer.param_groups[-1].get(key)) is not None:
                self.fact(Seen.GIVEN, [key, float(value)])

    def _of_a_seed(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        if isinstance(seed := next(iter([*args, *kwargs.values()]), None), int | np.integer):
            self.fact(Seen.GIVEN, ["seed", int(seed)])
        return original(*args, **kwargs)


def _flag(action: argparse.Action, comes_last: bool) -> Flag:
    takes = TYPES.get(action.type, "text")
    if isinstance(action, argparse.BooleanOptionalAction):
        takes = "on or off"
    elif action.nargs == 0:
        takes = "off" if action.const is False else "on"
    elif action.nargs in ("+", "*") or isinstance(action.nargs, int):
        takes = "list"
    choices = list(map(str, action.choices)) if action.choices and action.type in (None, str, int) else None
    return Flag(action.dest, list(action.option_strings), takes, choices, comes_last or takes == "list")


def _fields(settings: Any, depth: int) -> Iterator[tuple[str, Any]]:
    if depth and dataclasses.is_dataclass(settings):
        for field in dataclasses.fields(settings):
            value = getattr(settings, field.name, None)
            yield field.name, value
            yield from ((f"{field.name}.{name}", inner) for name, inner in _fields(value, depth - 1))
