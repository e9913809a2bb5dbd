"""Bring `script_args`, `lr`, `seed` and `weight_decay` to a script that has no placeholder for them."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from sweepgrad.command import places
from sweepgrad.command.command import Command
from sweepgrad.command.looks import Look, Looks
from sweepgrad.command.places import InTheCommand, Place, Placeholder
from sweepgrad.command.reading import Reading
from sweepgrad.errors import BadInput
from sweepgrad.ledger.flags import Flag
from sweepgrad.spec import placeholders, values
from sweepgrad.spec.cell import KEYS, OF_A_TRAINING, Cell
from sweepgrad.spec.request import Request

# A name only says what to try, in this order. It counts once the optimizer or a generator is seen to follow it.
NAMES = {
    "lr": (
        "learning_rate",
        "lr",
        r".*\.(learning_rate|lr)",
        r"(.*[._])?(base|max|peak|init|initial)_(learning_rate|lr)",
    ),
    "seed": ("seed", r".*\.seed", r"(.*[._])?(random|manual|global|torch)_seed", "seed_everything"),
    "weight_decay": ("weight_decay", "wd", r".*\.(weight_decay|wd)"),
}
TRIED_WITH: dict[str, Any] = {"lr": 0.000731, "seed": 104729, "weight_decay": 0.00731}  # values that no script has
RECEIVER = {"lr": "the optimizer", "seed": "a random generator", "weight_decay": "the optimizer"}
MOST_TRIED = 4  # places, for one key
NO_SUCH_FLAG = "sweepgrad_no_such_flag"


def keys_to_place(cell: Cell, request: Request) -> list[str]:
    """Those that were set, and have no placeholder."""
    asked = (key for key in OF_A_TRAINING if getattr(cell, key) != KEYS[key].default or key in request.swept)
    given = [*asked, *({"seed"} & request.given)]
    return [key for key in dict.fromkeys(given) if key not in cell.placeholders] if cell.script else []


def with_its_placeholders_filled(cell: Cell) -> tuple[Cell, set[str]]:
    """`{NAME}` takes the value of `script_args.NAME`. Also returns the names that have so been used."""
    script, used = cell.script or "", set[str]()
    for name, value in values.leaves(cell.script_args).items():
        pattern = re.compile(rf"(?<![${{])\{{(script_args\.)?{re.escape(name)}\}}")
        if name not in KEYS and pattern.search(script):
            text = placeholders.as_text(values.show(value))
            script, used = _filled(script, pattern, text), used | {name}
    return replace(cell, script=script) if used else cell, used


def _filled(script: str, pattern: re.Pattern[str], text: str) -> str:
    """With quotes for the shell, which depend on those that the placeholder stands in."""

    def quoted(found: re.Match[str]) -> str:
        around = re.sub(r"""'[^']*'|"(\\.|[^"\\])*"|\\.""", "", script[: found.start()])
        quote = next((character for character in around if character in "'\""), "")
        word = placeholders.join([text])
        return word if word == text else f"{quote}{word}{quote}"

    return pattern.sub(quoted, script)


class Flags:
    """Of the cells that share a command."""

    def __init__(self, cells: list[Cell], looks: Looks, count_gpus: Callable[[], int], is_a_dry_run: bool) -> None:
        self.cells, self.looks, self.count_gpus, self.is_a_dry_run = cells, looks, count_gpus, is_a_dry_run
        command = Command(cells[0], count_gpus)
        arguments = [word for word in command.words[command.first_argument :] if word != "--local-rank={local_rank}"]
        self.first_argument = len(cells[0].words()) - len(arguments)
        self.problems: list[str] = []
        self.lines: list[str] = []  # that say where each went
        self.arguments: dict[str, str] = {}  # the names of `script_args`, by their places
        self._seen: Look | None = None
        self._taken: dict[str, Place] = {}  # by key

    def place_in_the_command(self, names: list[str]) -> list[str]:
        """Those of `script_args` that are a flag's or a key's whole name. Returns the others.

        They come first, since one may choose the config file in which the others are to be found.
        """
        others = []
        for name in names:
            every = self._places(None if self.is_a_dry_run else self._first_look)
            if found := [one for one in places.named(every, values.word(name).__eq__) if isinstance(one, InTheCommand)]:
                self._put_the_argument(name, found[0].called(name))
            else:
                others.append(name)
        return others

    def place_the_rest(self, names: list[str], keys: list[str], may_be_unused: bool) -> list[Cell]:
        """With `may_be_unused`, the config reads `script_args` by itself."""
        for name in names:
            if found := self._place_of(name, complain=not may_be_unused):
                self._put_the_argument(name, found)
        for key in keys:
            self._put_the_key(key, keys)
        return [self._with_the_keys(cell) for cell in self.cells]

    def _with_the_keys(self, cell: Cell) -> Cell:
        for key, place in self._taken.items():
            if getattr(cell, key) is not None:
                found = "+".join(filter(None, [cell.flags_found, key]))
                cell = replace(place.put(cell, Placeholder(f"{{{key}}}")), flags_found=found)
        return cell

    def _look_at(self, cell: Cell) -> Look:
        cells = [replace(other, script=cell.script, rewrite=cell.rewrite) for other in self.cells]
        cells[0] = cell
        look = Reading(cells, self.looks, self.count_gpus).short_look()
        if look.trouble and cell.size == "auto":
            return Reading([replace(own, size="small") for own in cells], self.looks, self.count_gpus).short_look()
        return look

    def _places(self, look: Look | None) -> list[Place]:
        typed = places.in_the_command(self.cells[0].words(), self.first_argument, look)
        return [*typed, *(places.in_files(look) if look else ())]

    def _guesses(self, name: str) -> list[InTheCommand]:
        """For a parser that is not known, such as click or fire."""
        spellings = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"])
        flags = [*(Flag(name, [spelling]) for spelling in spellings), Flag(name, [])]
        return [InTheCommand(flag, self.first_argument) for flag in flags]

    # script_args

    def _place_of(self, name: str, complain: bool) -> Place | None:
        word = values.word(name)
        look = None if self.is_a_dry_run else self._first_look
        every = self._places(look)
        whole, last_part = places.named(every, word.__eq__), places.named(every, lambda one: one.endswith(f".{word}"))
        flags = [place for place in [*whole, *last_part] if isinstance(place, InTheCommand)]
        if len(rivals := flags or whole or last_part) == 1:
            return rivals[0]
        if look is None:
            return self._guesses(name)[0]
        if rivals:
            self._refuse(name, f"it may mean {' or '.join(map(str, rivals[:3]))}. Give its whole name, or set rewrite.")
        elif guess := self._by_trying(name):
            return guess
        elif complain:
            hint = values.suggestion(name, {place.name for place in every})
            failed = f' The script did not train: "{look.error}" See {look.log}.' if look.error and not hint else ""
            fix = f"Check the name, or put {{{name}}} into script=."
            self._refuse(name, f"the script has no such flag, key or value in a config file.{hint or failed} {fix}")
        return None

    @property
    def _first_look(self) -> Look:
        """The first that trained. Until then, the script may only have lacked a value that it has since been given."""
        if not (self._seen and self._seen.trained):
            self._seen = self._look_at(self.cells[0])
        return self._seen

    def _by_trying(self, name: str) -> Place | None:
        """The script trains with it, and does not with a name that no script has."""
        cell, value = self.cells[0], self.cells[0].value(f"script_args.{name}")
        if any(flag.spellings for flag in self._first_look.flags) and not self._first_look.error:
            return None
        for guess in self._guesses(name):
            spellings = [f"--{NO_SUCH_FLAG}"] if guess.flag.spellings else []
            nonsense, tried = InTheCommand(Flag(NO_SUCH_FLAG, spellings), self.first_argument), guess.put(cell, value)
            if self._look_at(tried).trained and not self._look_at(nonsense.put(tried, value)).trained:
                return guess
        return None

    def _put_the_argument(self, name: str, place: Place) -> None:
        self.lines.append(f"script_args.{name} sets {place}")
        self.arguments[str(place)] = name
        for number, cell in enumerate(self.cells):
            if name in (own := values.leaves(cell.script_args)):
                try:
                    self.cells[number] = place.put(cell, own[name])
                except BadInput as error:
                    self.problems.append(str(values.refuse(f"script_args.{name}", own[name], str(error))))

    def _refuse(self, name: str, why: str) -> None:
        key = f"script_args.{name}"
        self.problems.append(
            f"{key}={','.join(dict.fromkeys(values.show(cell.value(key)) for cell in self.cells))}: {why}"
        )

    # lr, seed and weight_decay

    def _put_the_key(self, key: str, keys: list[str]) -> None:
        if self.is_a_dry_run:
            return self._take(key, self._candidates(key, None)[0], "which a dry run does not try")
        for place in self._candidates(key, self._first_look)[:MOST_TRIED]:
            asked, got = TRIED_WITH[key], self._given(key, place, keys, 1)
            if asked in got:
                return self._take(key, place, f"and {RECEIVER[key]} gets it")
            if got and (others := self._given(key, place, keys, 2)) and (new := set(got) - set(others)):
                return self._take(key, place, f"and {RECEIVER[key]} gets {max(new):g} for {asked:g}")
        if key == "seed" and {cell.seed for cell in self.cells} == {KEYS["seed"].default}:
            return None
        shown, look = ",".join(dict.fromkeys(values.show(getattr(cell, key)) for cell in self.cells)), self._first_look
        failed = f' The script did not train: "{look.error}" See {look.log}.' if look.error else ""
        return self.problems.append(
            f"{key}={shown} cannot reach the script: no flag or config value was found that changes what "
            f"{RECEIVER[key]} gets.{failed} Put {{{key}}} into script=, or set its flag with +script_args.NAME=."
        )

    def _candidates(self, key: str, look: Look | None) -> list[Place]:
        every = self._places(look)
        found = [place for name in NAMES[key] for place in places.named(every, re.compile(name).fullmatch)]
        found.sort(key=lambda place: not isinstance(place, InTheCommand))
        has_a_parser = look and any(flag.spellings for flag in look.flags)
        guesses = [] if has_a_parser else [self._guesses(name)[0] for name in NAMES[key][:2] if name.isidentifier()]
        return [*found, *guesses]

    def _given(self, key: str, place: Place, keys: list[str], factor: int) -> list[float]:
        """The other keys are tried in their likeliest places too, which mostly makes one look do for all."""
        likeliest = {other: self._candidates(other, self._first_look)[:1] for other in keys} | {key: [place]}
        together, tried = self.cells[0], TRIED_WITH | {key: factor * TRIED_WITH[key]}
        for other, some in likeliest.items():
            together = some[0].put(together, Placeholder(tried[other])) if some else together
        if not (look := self._look_at(together)).trained:
            look = self._look_at(place.put(self.cells[0], Placeholder(tried[key])))
        return look.given.get(key, [])

    def _take(self, key: str, place: Place, how: str) -> None:
        self.lines.append(f"{key} sets {place}, {how}")
        self._taken[key] = place
        if name := self.arguments.get(str(place)):
            self.problems.append(f"{key} and script_args.{name} both set {place}. Remove one of the two.")
