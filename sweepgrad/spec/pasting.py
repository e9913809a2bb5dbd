"""A command as it comes from a web page or a chat: with a prompt, other spaces, and lines that were joined."""

import re
import unicodedata

from sweepgrad.errors import BadInput
from sweepgrad.spec.launch import QUOTED

SPACES = re.compile("[\u00a0\u2002-\u200a\u202f\u3000]")
INVISIBLE = re.compile("[\ufeff\u200b\u2060]")
PROMPT = re.compile(r"^\s*([$%>]\s+|!(?=\w))")
JOINED = re.compile(r"\\[ \t]*\n|(?<!\S)\\(\s+|$)|\\\s+(?=--?[A-Za-z])")
LOOKS_ALIKE = re.compile("(?:^|(?<=[\\s=]))[\u2018\u2019\u201c\u201d\u201e]|(?:^-?|(?<=\\s)-?)[\u2010-\u2015\u2212]")


def tidy(key: str, text: str) -> str:
    """What stands in quotes stays as it is. Raises BadInput for a character that only looks like a dash or a quote."""
    parts = re.split(r"""('[^']*'|"(?:\\.|[^"\\])*")""", INVISIBLE.sub("", text).replace("\r\n", "\n").strip())
    parts[::2] = [JOINED.sub(" ", SPACES.sub(" ", part)) for part in parts[::2]]
    text = PROMPT.sub("", "".join(parts)).strip()
    _refuse_lookalikes(key, QUOTED.sub("_", text))
    return text


def tidy_words(words: list[str]) -> list[str]:
    """Of a command that a shell has split. That leaves a no-break space inside a word, and makes a space of `\\ `."""
    found = []
    for word in words:
        bare = INVISIBLE.sub("", word).strip(" \r")
        if " " in bare or not word:  # It was quoted.
            found.append(word)
        else:
            found += filter(None, SPACES.split(bare))
            _refuse_lookalikes("script", SPACES.sub(" ", bare))
    return [word for word in found[found[:1] == ["$"] :] if word != "\\"]


def _refuse_lookalikes(key: str, text: str) -> None:
    if found := LOOKS_ALIKE.search(text):
        character, word = found[0][-1], re.sub(r"=.*", "", text[text.rfind(" ", 0, found.end()) + 1 :].split()[0])
        name = unicodedata.name(character).lower()
        meant = "a straight quote" if "quotation" in name else "plain hyphens"
        raise BadInput(
            f"{key}= holds {character} (U+{ord(character):04X}, {name}) in {word}, as web pages print it. Type {meant} "
            "in its place."
        )
