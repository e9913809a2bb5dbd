"""Keep a sweep's tokens and passwords out of all that it shows. docs/report.md has the rules.

Each secret has a name. Text shows `<hidden:NAME>` in its place, and a command reads the environment variable NAME.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import html
import json
import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

from sweepgrad.errors import BadInput
from sweepgrad.secrets import credentials, variables
from sweepgrad.secrets.credentials import is_common

FROM_ENVIRONMENT = re.compile(r"\$\{\s*oc\.env:\s*['\"]?(\w+)[^{}]*\}")
STAND_IN = r"<hidden:\w+>|\$\{oc\.env:\w+\}|\$\{\w+:\?\}"
QUOTED_OR_FILLED = re.compile(rf"""(["'])(?:\\.|(?!\1).)*+\1|{STAND_IN}""")
SHORTEST = 4  # A shorter secret is hidden only beside its name.
SHORTEST_PIECE = 8  # of a secret that was cut off, where a long line or error was shortened

Mask = Callable[[str, str], str]  # (a secret, the text that spells it) -> what stands in for it


def from_environment(typed: Any, used: Any) -> dict[str, str]:
    """The secret variables whose values are in `used`: those that `typed` reads, and those that are named as one."""
    text = "\n".join(set(strings(used)))
    return {name: value for name, value in (_read_by(typed) | _exported()).items() if value in text}


def of_input(typed: Any, settings: Any = None, commands: Iterable[str] = ()) -> Secrets:
    """Those in input that has not been read yet, and that a refusal may quote."""
    return Secrets(_read_by(typed), settings, commands)


def _read_by(typed: Any) -> dict[str, str]:
    names = FROM_ENVIRONMENT.findall(str(typed))
    return secret_variables({name: os.environ[name] for name in names if name in os.environ})


def secret_variables(read: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in read.items()
        if credentials.is_secret(name, value) or not credentials.is_harmless(value)
    }


def _exported() -> dict[str, str]:
    return {
        name: value
        for name, value in variables.current().items()
        if not is_common(value) and credentials.is_secret(name, value)
    }


def _in_exported_addresses() -> Iterator[tuple[str, str]]:
    """As in DATABASE_URL, DISCORD_WEBHOOK or a connection string."""
    for name, value in variables.current().items():
        yield from credentials.in_addresses(name, value)
        yield from _in_text(value)


def strings(data: Any) -> Iterator[str]:
    if isinstance(data, str):
        yield data
    elif isinstance(data, Mapping | list | tuple):
        for item in data.values() if isinstance(data, Mapping) else data:
            yield from strings(item)


class Secrets:
    def __init__(self, environment: Mapping[str, str], settings: Any = None, commands: Iterable[str] = ()) -> None:
        """Those of the `environment`, and all that can be found in `settings` and in shell `commands`."""
        self._names: dict[str, str] = {}  # by value
        self._numbers: set[str] = set()  # those that were not given as text
        self._add(environment.items(), keep_names=True)
        self._add(credentials.in_setting("", settings))
        for command in commands:  # What the settings have given is hidden first, since a command may list values.
            self._add(credentials.in_words([self._replace(word, self._hidden) for word in _split(command)]))
        self.were_given = bool(self._names)
        self._add(_exported().items(), keep_names=True)  # A script may read these by itself, and print them.
        self._add(_in_exported_addresses())

    def __bool__(self) -> bool:
        return bool(self._names)

    def _add(self, found: Iterable[tuple[str, Any]], keep_names: bool = False) -> None:
        taken = set(self._names.values())
        for given, value in found:
            if (text := str(value)) in self._names or not text.strip():
                continue
            stem = given if keep_names else credentials.words_of(re.sub(r"^(task|script)_args\.", "", given)).upper()
            stem = re.sub(r"\W", "_", stem)
            name, number = stem, 1
            while name in taken:
                number += 1
                name = f"{stem}_{number}"
            self._names[text] = name
            taken.add(name)
            if not isinstance(value, str):
                self._numbers.add(text)

    def with_those_in(self, output: Any) -> Secrets:
        """These, and any that errors or lines of source code give away."""
        if all(new[1] in self._names for text in strings(output) for new in _in_text(text)):
            return self
        return self.with_more([new for text in strings(output) for new in _in_text(self._replace(text, self._hidden))])

    def with_more(self, found: Sequence[tuple[str, Any]]) -> Secrets:
        """`found` gives each one's name and value."""
        if not found:
            return self
        wider = copy.copy(self)
        wider._names, wider._numbers = dict(self._names), set(self._numbers)
        wider._add(found)
        return wider

    def message(self, text: str) -> str:
        """A message of sweepgrad's, which may quote what the user typed."""
        return str(self.with_those_in(text).hide(text, common=False))

    def hide(self, data: Any, name: str = "", *, common: bool = True) -> Any:
        """A copy of JSON data. Without `common`, a short word or number is hidden only beside its name."""
        if not self._names:
            return data
        if isinstance(data, dict):
            return {key: self.hide(item, f"{name}.{key}".lstrip("."), common=common) for key, item in data.items()}
        if isinstance(data, list):
            flags = [item if str(item).startswith("-") else name for item in [name, *data]]
            return [self.hide(item, str(flag), common=common) for flag, item in zip(flags, data, strict=False)]
        if common and str(data) in self._names and credentials.is_secret(name, str(data)):
            return self._hidden(str(data), "")
        return self._replace(data, self._hidden, common) if isinstance(data, str) else data

    def command(self, command: str) -> str:
        """A command of sweepgrad's that does the same, once each secret's variable is set."""
        if self._replace(command, self._hidden) == command and "'\"'\"'" not in command:
            return command
        words = _split(command)
        if [word.lower() for word in words[3:4]] != ["audit"]:
            return shlex.join(map(self._override, words))
        # `audit` hands a script's arguments on as they are, so here the shell fills them in.
        return " ".join(map(_for_a_shell, self.hide(words)))

    @contextlib.contextmanager
    def kept_out_of_refusals(self) -> Iterator[None]:
        try:
            yield
        except BadInput as error:
            if (hidden := self.with_those_in(str(error)).hide(str(error))) != str(error):
                raise BadInput(hidden) from None
            raise

    def _hidden(self, secret: str, spelled: str) -> str:
        return f"<hidden:{self._names[secret]}>"

    def _interpolated(self, secret: str, spelled: str) -> str:
        variable = f"${{oc.env:{self._names[secret]}}}"
        if quote := re.search(r"""'(\\*")'\1'""", spelled):  # It stood in single quotes, and holds one itself.
            return f"'{quote[1]}{variable}{quote[1]}'"
        return variable

    def _override(self, word: str) -> str:
        """A variable holds text, so a task's argument that was a number is decoded."""
        numbers = {self._interpolated(number, "") for number in self._numbers if "task_args" in word}
        word = self._replace(word, self._interpolated)
        return QUOTED_OR_FILLED.sub(lambda m: f'"${{oc.decode:{m[0]}}}"' if m[0] in numbers else m[0], word)

    def _replace(self, text: str, mask: Mask, common: bool = True) -> str:
        pattern, secrets = _pattern(tuple(self._names), common)
        text = pattern.sub(lambda m: mask(secrets[m.lastindex - 1], m[0]) if m.lastindex else m[0], text)
        if any(map(is_common, self._names)):
            for match, group in reversed(list(credentials.pairs(text))):
                if match[group] in self._names:
                    text = text[: match.start(group)] + mask(match[group], "") + text[match.end(group) :]
            text = re.sub(r"(?<=:)[^\s/:@]+(?=@)", lambda m: mask(m[0], "") if m[0] in self._names else m[0], text)
        return text


_in_text = functools.lru_cache(4096)(lambda text: list(credentials.in_text(text)))


def _split(command: str) -> list[str]:
    try:
        return shlex.split(command)
    except ValueError:
        return command.split()


def _for_a_shell(word: str) -> str:
    parts = re.split(r"<hidden:(\w+)>", word)
    quoted = (f'"${{{part}:?}}"' if place % 2 else shlex.quote(part) for place, part in enumerate(parts) if part)
    return "".join(quoted) or "''"


@functools.lru_cache(32)
def _pattern(secrets: tuple[str, ...], common: bool) -> tuple[re.Pattern[str], list[str]]:
    """It has a group for each way to find a secret, longest first. The list gives each group's secret."""
    ways: list[tuple[str, str]] = []
    for secret in sorted(secrets, key=len, reverse=True):
        if not is_common(secret):
            lines = (line.strip() for line in secret.splitlines() if len(line) > 2 * SHORTEST_PIECE)
            texts = dict.fromkeys([secret, unquote(secret), *lines])
            ways += [(_spellings(text), secret) for text in texts if not is_common(text)]
        elif common and len(secret) >= SHORTEST_PIECE:
            ways.append((_spellings(secret), secret))
        elif common and len(secret) >= SHORTEST:
            ways.append((rf"(?:(?<![\w./-])|(?<=\\n)){_spellings(secret)}(?![\w/-]|\.\w)", secret))
    for secret in (secret for secret in secrets if re.fullmatch(r"[\w+=-]{16,200}", secret)):
        cuts = range(SHORTEST_PIECE, len(secret))
        ways.append((rf"(?:{'|'.join(re.escape(secret[:cut]) for cut in cuts)})\Z", secret))
        ways.append((rf"\A(?:{'|'.join(re.escape(secret[-cut:]) for cut in reversed(cuts))})", secret))
    return re.compile("|".join([STAND_IN, *(f"({way})" for way, _ in ways)])), [secret for _, secret in ways]


def _spellings(text: str) -> str:
    """Matches the text as it is, and as a shell, Hydra, repr(), JSON, HTML or a URL escapes it, also twice over.

    Braces are doubled where they could be taken for a placeholder.
    """
    return "".join(map(_character, re.sub(r"([\\{}])\1+", r"\1", text)))


def _character(character: str) -> str:
    if character.isascii() and character.isalnum():
        return character
    if character in "{}":
        return f"(?:\\{character}|(?i:%(?:25)?{ord(character):x})){{1,4}}"
    if character == "\\":
        return r"(?:\\+|(?i:%5c)+)"
    raw = character.encode(errors="backslashreplace")
    escapes = {json.dumps(character)[1:-1], ascii(character)[1:-1], repr(raw)[2:-1], character}
    ways = [r"\\*" + re.escape(way).replace(r"\\", r"\\+") for way in sorted(escapes, key=len, reverse=True)]
    ways += ["(?i:" + "".join(f"%(?:25)?{byte:02x}" for byte in raw) + ")", re.escape(html.escape(character))]
    own = {"'": [r"""'\\*"'\\*"'""", r"'\\+''"], " ": [r"\+"]}.get(character, [])
    return f"(?:{'|'.join(own + ways)})"
