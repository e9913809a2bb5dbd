"""The `{...}` among a script's arguments.

    {micro_batch}                  a key's value
    {accum_steps*world_size}       arithmetic: + - * / // and brackets
    {amp:fp32=no:fp16=half}        other spellings for some values; `*` stands for all the rest
    {amp:fp16?--fp16}              text for that value, and nothing for the others
    {{epoch}}                      the text {epoch}

Other braces, such as a JSON argument's, are left alone.
"""

import ast
import operator
import re
import shlex
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from sweepgrad.errors import BadInput
from sweepgrad.spec import syntax, values

BRACES = re.compile(r"\{\{(?P<escaped>[A-Za-z_(][^{}]*|\d+[*+][^{}]*)\}\}|\{(?P<inside>[^{}]*)\}")
FORM = re.compile(r"(?P<formula>[\w.+*/() -]{1,200})(?P<cases>(:[\w.*-]+[=?][^:]*)*)")
NAME = re.compile(r"(?<![\w.])[A-Za-z_]\w*")
OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
}


def names(text: str, known: Collection[str]) -> set[str]:
    """Those that its placeholders use, whether known or not."""
    forms = (_form(match, known) for match in BRACES.finditer(text))
    return {name for form in forms if form for name in NAME.findall(form["formula"].lower())}


def escape(word: str, known: Collection[str]) -> str:
    """So that braces which are no placeholder reach the script as they are. Nor is Hydra's ${seed} one."""

    def protect(match: re.Match[str]) -> str:
        used = names(match[0], known)
        return f"{{{match[0]}}}" if used - set(known) or (used and word[: match.start()][-1:] == "$") else match[0]

    return BRACES.sub(protect, word)


def as_text(value: str) -> str:
    """So that a value with braces, such as a file name's pattern, is no placeholder."""
    return re.sub(r"\{[A-Za-z_]\w*\}", r"{\g<0>}", value)


def fill(text: str, settings: Mapping[str, Any]) -> str:
    return Filler("script", settings).text(text)


def for_yaml(number: str) -> str:
    """It would read 1e-05 as text."""
    return re.sub(r"^(-?\d+)(?=e[-+]\d+$)", r"\1.0", number)


def join(words: Iterable[str]) -> str:
    """As for a shell, except that a placeholder needs no quotes."""

    def quoted(word: str) -> str:
        plain = re.sub(r"[{}*?()]", "a", word) if "{" in word else word
        return word if shlex.quote(plain) == plain else shlex.quote(word)

    return " ".join(map(quoted, words))


@dataclass
class Filler:
    key: str  # that holds the text, for a refusal
    settings: Mapping[str, Any]
    uneven: str | None = None  # the first placeholder whose division of whole numbers left a remainder

    def words(self, words: Iterable[str]) -> list[str]:
        """A word of which nothing is left vanishes."""
        return [filled for word in words if (filled := self.text(word)) or not word]

    def text(self, text: str) -> str:
        return BRACES.sub(self._fill, text)

    def _fill(self, match: re.Match[str]) -> str:
        if match["escaped"]:
            return match[0][1:-1]
        if (form := _form(match, self.settings)) is None:
            return match[0]
        try:
            value = str(self._value(syntax.expression(form["formula"].strip().lower()), match[0]))
        except (SyntaxError, ArithmeticError):
            raise self._refuse(match[0], "cannot be worked out. Use keys, numbers and + - * / //") from None
        value = for_yaml(value) if self.key == "rewrite" else value
        cases = re.findall(r":([\w.*-]+)([=?])([^:]*)", form["cases"])
        otherwise = "" if any(sign == "?" for _, sign, _ in cases) else value
        return next((text for case, _, text in cases if case.lower() in (value.lower(), "*")), otherwise)

    def _value(self, node: ast.expr, typed: str) -> Any:
        if isinstance(node, ast.Constant) and type(node.value) in (int, float):
            return node.value
        if isinstance(node, ast.Name):
            if node.id not in self.settings:
                hint = values.suggestion(node.id, self.settings) or f" Use one of: {', '.join(self.settings)}."
                fix = f"For a value of your own, set +script_args.{node.id}=."
                raise self._refuse(typed, f"is not a placeholder.{hint} {fix} For the text itself, write {{{typed}}}")
            if self.settings[node.id] is None:
                raise self._refuse(typed, f"has no value. Set {node.id}=")
            return self.settings[node.id]
        if not (isinstance(node, ast.BinOp) and type(node.op) in OPERATORS):
            raise SyntaxError
        left, right = self._value(node.left, typed), self._value(node.right, typed)
        if not {type(left), type(right)} <= {int, float}:
            raise self._refuse(typed, "does arithmetic on a key that is not a number. Spell its values out with :A=B")
        if isinstance(node.op, ast.Div | ast.FloorDiv) and type(left) is type(right) is int:
            self.uneven = self.uneven or (typed if left % right else None)
            return left // right
        result = OPERATORS[type(node.op)](left, right)
        return float(f"{result:.12g}") if isinstance(result, float) else result

    def _refuse(self, typed: str, why: str) -> BadInput:
        return BadInput(f"{typed} in {self.key}= {why}.")


def _form(match: re.Match[str], known: Collection[str]) -> re.Match[str] | None:
    """A lone name is always meant as a placeholder, and anything longer only if it holds a known one."""
    form = FORM.fullmatch(match["inside"] or "")
    if form is None or NAME.fullmatch(form[0]):
        return form
    return form if set(NAME.findall(form["formula"].lower())) & set(known) else None
