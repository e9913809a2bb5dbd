"""The places where a script can be given a value, and how to write one into each."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sweepgrad.command import config_files
from sweepgrad.command.looks import Look
from sweepgrad.errors import BadInput
from sweepgrad.ledger.flags import Flag
from sweepgrad.spec import placeholders, values
from sweepgrad.spec.cell import Cell

A_FLAG = re.compile(r"--?[A-Za-z_].*")
TYPED = re.compile(r"(?P<before>\+{0,2}(?P<dashes>-{0,2})(?P<name>[A-Za-z_][\w./@-]*))(?P<joined>=.*)?", re.DOTALL)


class Placeholder(str):
    """A value that is filled in for each cell."""


@dataclass(frozen=True)
class InTheCommand:
    flag: Flag
    first_argument: int  # the script's, among the command's words
    prefix: str = ""  # Hydra's + before a key
    joins: bool = True  # its value, with =

    @property
    def name(self) -> str:
        return self.flag.name

    def __str__(self) -> str:
        return max(self.flag.spellings, key=len, default=f"{self.name}=")

    def called(self, name: str) -> "InTheCommand":
        """A switch that is called by its flag, as no_bias for --no-bias, is given when that is true."""
        typed = [one for one in self.flag.spellings if values.word(one.lstrip("-")) == values.word(name)]
        is_a_switch = self.flag.takes in ("off", "on or off")
        if not (typed and is_a_switch) or values.word(name) == values.word(self.name):
            return self
        pair = [*typed, *(one for one in self.flag.spellings if one not in typed)]
        return replace(
            self, flag=self.flag._replace(spellings=pair, takes="on" if self.flag.takes == "off" else "on or off")
        )

    def put(self, cell: Cell, value: Any) -> Cell:
        """In the place of what the command has for it, or else added. Raises BadInput if it cannot take that."""
        words, new = cell.words(), self._words(value)
        spans = list(self._spans(words))
        place = spans[-1].start if spans else len(words) if self.flag.comes_last else self.first_argument
        for span in reversed(spans):
            words[span] = new if span.start == place else []
        if not spans:
            words[place:place] = new
        return replace(cell, script=placeholders.join(words))

    def _spans(self, words: list[str]) -> Iterator[slice]:
        names = {
            *self.flag.spellings,
            *(_negated(one) for one in self.flag.spellings if self.flag.takes == "on or off"),
        }
        for place, word in enumerate(words):
            typed = TYPED.fullmatch(word)
            if place < self.first_argument and word.startswith("-"):  # It is the launcher's.
                continue
            if typed and typed["joined"] and typed["before"].lstrip("+") in (names or {self.name}):
                yield slice(place, place + 1)
            elif word in names:
                rest = words[place + 1 :]
                given = next((n for n, other in enumerate(rest) if A_FLAG.fullmatch(other) or other == "--"), len(rest))
                most = {"list": given, "on": 0, "off": 0, "on or off": 0}.get(self.flag.takes, 1)
                yield slice(place, place + 1 + min(given, most))

    def _words(self, value: Any) -> list[str]:
        flag = self.flag
        if flag.takes in ("on", "off", "on or off"):
            if not isinstance(value, bool):
                raise BadInput(f"{self} is a switch. Use true or false.")
            if flag.takes == "on or off":
                return [flag.spellings[0] if value else _negated(flag.spellings[0])]
            return [str(self)] if value == (flag.takes == "on") else []
        if flag.takes == "list":
            return [str(self), *map(self._text, value if isinstance(value, list) else [value])]
        if not flag.spellings:
            return [f"{self.prefix}{self.name}={self._text(value)}"]
        return [f"{self}={self._text(value)}"] if self.joins else [str(self), self._text(value)]

    def _text(self, value: Any) -> str:
        if isinstance(value, Placeholder):
            return str(value)
        text = str(value) if isinstance(value, bool) else values.show(value)
        if self.flag.takes == "bool" and value is False:  # To type=bool, any text is true.
            text = ""
        if self.flag.takes == "override" and not isinstance(value, bool):
            text = values.as_override(value)
        number = values.number(text)
        if self.flag.choices and text not in self.flag.choices:
            raise BadInput(f"{self} takes one of {', '.join(self.flag.choices)}.")
        if (self.flag.takes == "int" and not re.fullmatch(r"-?\d+", text)) or (
            self.flag.takes == "float" and math.isnan(number)
        ):
            raise BadInput(f"{self} takes a {'whole ' * (self.flag.takes == 'int')}number.")
        return placeholders.as_text(text)


@dataclass(frozen=True)
class InFiles:
    entries: list[config_files.Entry]  # One file may override another, so the name changes in all.

    @property
    def name(self) -> str:
        return self.entries[0].name

    def __str__(self) -> str:
        return f"{self.name} in {', '.join(f'{entry.file}:{entry.line}' for entry in self.entries)}"

    def put(self, cell: Cell, value: Any) -> Cell:
        words = cell.words("rewrite")
        for entry in self.entries:
            text = value if isinstance(value, Placeholder) else placeholders.as_text(entry.literal(value))
            before = f"{entry.file}:{entry.line}:{entry.column}="
            words = [*(word for word in words if not word.startswith(before)), before + text]
        return replace(cell, rewrite=placeholders.join(words))


Place = InTheCommand | InFiles


def in_the_command(words: Sequence[str], first: int, look: Look | None) -> list[InTheCommand]:
    """What the script's parser takes, and any other flag, key or variable that is typed."""
    typed = []
    for place, word in enumerate(words):
        found = TYPED.fullmatch(word)
        is_a_variable = place < first and all("=" in earlier for earlier in words[: place + 1])
        if found and (place >= first or is_a_variable) and (found["joined"] or found["dashes"]):
            is_a_switch = not found["joined"] and bool(A_FLAG.fullmatch("".join(words[place + 1 : place + 2]) or "--x"))
            flag = Flag(found["name"], [found["before"]] if found["dashes"] else [], "on" if is_a_switch else "text")
            prefix = "" if found["dashes"] else found["before"].removesuffix(found["name"])
            typed.append(InTheCommand(flag, first, prefix, joins=bool(found["joined"])))
    known = [InTheCommand(flag, first) for flag in (look.flags if look else ())]
    spellings = {spelling for place in known for spelling in place.flag.spellings}
    keys = {place.name for place in known if not place.flag.spellings}
    unknown = (
        one for one in typed if not spellings.intersection(one.flag.spellings) and (one.prefix or one.name not in keys)
    )
    return [*unknown, *known]


def in_files(look: Look) -> list[InFiles]:
    """Those of config files before those of code. A name that one file sets twice is a place of its own each time."""
    found = [
        entry
        for path in sorted(look.files, key=lambda path: path.suffix == ".py")
        for entry in config_files.entries(path)
    ]
    by_name: dict[tuple[str, int], list[config_files.Entry]] = {}
    seen: Counter[tuple[str, str]] = Counter()
    for entry in found:
        by_name.setdefault((entry.name, seen[entry.file, entry.name]), []).append(entry)
        seen[entry.file, entry.name] += 1
    return list(map(InFiles, by_name.values()))


def named(places: Sequence[Place], is_it: Callable[[str], object]) -> list[Place]:
    """Each once. `is_it` gets a name or a flag in lower case, with _ between its words and no dashes in front."""
    found: dict[str, Place] = {}
    for place in places:
        names = [place.name, *(place.flag.spellings if isinstance(place, InTheCommand) else ())]
        if any(is_it(values.word(name.lstrip("-"))) for name in names):
            found.setdefault(str(place), place)
    return list(found.values())


def _negated(spelling: str) -> str:
    """As argparse and tyro have it: --optim.no-fused for --optim.fused."""
    return re.sub(r"(^--|\.)(no-)?(?=[^.]*$)", lambda found: found[1] + ("" if found[2] else "no-"), spelling, count=1)
