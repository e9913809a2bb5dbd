"""Whole numbers that are written in the user's code and config files, under a name that may set the layout."""

import ast
import math
import os
import re
from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence
from pathlib import Path

from sweepgrad.command.settings import Kind, Roles, Setting, kind_of, last_words
from sweepgrad.spec.rewrites import NUMBER
from sweepgrad.spec.source import parse

LARGEST_BYTES = 2**19  # Anything larger is data.
LARGEST = 2**31  # No batch or accumulation is larger.
LONGEST_NUMBER, LARGEST_POWER = 20, 31  # so that a hash or 9**999999 takes no time to work out
PREPARED = re.compile(r".*/prepared-\w+/[\w-]+/")  # where a file lies that a shell script made
OF_A_LIBRARYS_MODEL = re.compile(rb'"(architectures|transformers_version|_diffusers_version|tokenizer_class)"')
ENTRY = re.compile(rb"""(?<![\w.-])-*([A-Za-z_][\w.-]{0,80})["']?(?:[ \t]*[:=][ \t]*["']?|(?<=[a-z]) )(?=\d)""")


def in_file(path: Path, roles: Roles | None = None) -> Iterator[Setting]:
    if not path.is_file() or path.stat().st_size > LARGEST_BYTES:
        return
    if path.suffix == ".json" and OF_A_LIBRARYS_MODEL.search(path.read_bytes()):
        return
    shown = os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)
    lines = path.read_bytes().splitlines()
    found = _in_python(path, lines, roles) if path.suffix == ".py" else _in_config(lines)
    for (line, start), name in {(line, start): name for name, line, start in found}.items():
        kind, number = kind_of(name, roles), NUMBER.match(lines[line - 1], start)
        if kind and kind != "amp" and number and name != "b" and (value := _value(number[0])):
            label, place = f"{PREPARED.sub('', shown)}:{line}: {name} = ", f"{shown}:{line}:{start + 1}="
            yield Setting(kind, "file", label, str(value), place, name=name)


def roles(paths: Sequence[Path]) -> Roles:
    """The names that a DataLoader gets as its batch size, and those that a loss is divided by."""
    found: dict[str, Kind] = {}
    for path in paths:
        found |= {last_words(_name(below)): "accum" for _, below in _divisions(path, "loss|backward")}
        found |= {last_words(_name(size)): "batch" for node in _nodes(path) for size in _batch_size(node)}
    return {name: kind for name, kind in found.items() if name}


def divisors(path: Path) -> Iterator[tuple[int, str]]:
    """Each bare number that divides a loss, a gradient or a number of steps, with its place. It may copy a setting."""
    for line, below in _divisions(path, "loss|grad|backward|steps|sched"):
        if isinstance(below, ast.Constant) and isinstance(below.value, int | float) and 1 < below.value < LARGEST:
            yield round(below.value), f"{path.name}:{line}"


def _nodes(path: Path) -> Iterator[ast.AST]:
    tree = parse(path) if path.suffix == ".py" and path.is_file() else None
    return ast.walk(tree) if tree else iter(())


def _divisions(path: Path, about: str) -> Iterator[tuple[int, ast.expr]]:
    """The line and the divisor of each, in statements that hold such a word. `* 0.25` divides by 4."""
    simple = (ast.Assign, ast.AugAssign, ast.Expr, ast.Return)
    for statement in _nodes(path):
        if not isinstance(statement, simple):
            continue
        for node in ast.walk(statement):
            if not isinstance(node, ast.BinOp | ast.AugAssign):
                continue
            if (divisor := _divisor(node)) and re.search(about, ast.unparse(statement).lower()):
                yield node.lineno, divisor


def _divisor(node: ast.BinOp | ast.AugAssign) -> ast.expr | None:
    sides = [node.right, node.left] if isinstance(node, ast.BinOp) else [node.value]
    if isinstance(node.op, ast.Div | ast.FloorDiv):
        return sides[0]
    if not isinstance(node.op, ast.Mult):
        return None
    factors = (side.value for side in sides if isinstance(side, ast.Constant) and isinstance(side.value, float))
    return next((ast.Constant(1 / factor) for factor in factors if factor and (1 / factor).is_integer()), None)


def _batch_size(node: ast.AST) -> list[ast.expr]:
    if not (isinstance(node, ast.Call) and _name(node.func).endswith(("DataLoader", "BatchSampler"))):
        return []
    return [*node.args[1:2], *(keyword.value for keyword in node.keywords if keyword.arg == "batch_size")]


def _value(number: bytes) -> int:
    """Of a product such as `5 * 2**3`. 0 if it is too long to be a setting."""
    if len(number) > LONGEST_NUMBER:
        return 0
    factors = (factor.partition(b"^") for factor in number.replace(b"**", b"^").replace(b"_", b"").split(b"*"))
    return math.prod(int(base) ** min(int(power or 1), LARGEST_POWER) for base, _, power in factors)


def _in_config(lines: list[bytes]) -> Iterator[tuple[str, int, int]]:
    for number, line in enumerate(lines, 1):
        yield from ((entry[1].decode(), number, entry.end()) for entry in ENTRY.finditer(line.partition(b"#")[0]))


def _in_python(path: Path, lines: list[bytes], roles: Roles | None) -> Iterator[tuple[str, int, int]]:
    for node in _nodes(path):
        for name, value in _named(node):
            if not kind_of(name, roles):
                continue
            for number in _numbers(value):
                bom = len(BOM_UTF8) if number.lineno == 1 and lines[0].startswith(BOM_UTF8) else 0
                yield name, number.lineno, number.col_offset + bom


def _named(node: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    """The expressions to which this node gives a name."""
    if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            unpacked = isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple)
            pairs = zip(target.elts, node.value.elts, strict=False) if unpacked else [(target, node.value)]  # type: ignore[attr-defined]
            yield from ((_name(left), right) for left, right in pairs)
    elif isinstance(node, ast.keyword) and node.arg:
        yield node.arg, node.value
    elif isinstance(node, ast.Dict):
        yield from ((_name(key), value) for key, value in zip(node.keys, node.values, strict=True) if key)
    elif isinstance(node, ast.arguments):
        pairs = zip(reversed(node.posonlyargs + node.args), reversed(node.defaults), strict=False)
        keywords = zip(node.kwonlyargs, node.kw_defaults, strict=True)
        yield from ((argument.arg, default) for argument, default in (*pairs, *keywords) if default)
    elif sizes := _batch_size(node):
        yield "batch_size", sizes[0]
    elif isinstance(node, ast.Call):  # add_argument("--batch", default=8), config.get("batch", 8) and the like
        texts = (_name(first) for first in node.args[:2] if isinstance(first, ast.Constant))
        yield from ((text, node) for text in texts if re.fullmatch(r"[\w.-]+", text))


def _name(node: ast.expr) -> str:
    if isinstance(node, ast.Subscript):
        return _name(node.slice)
    name = getattr(node, "id", None) or getattr(node, "attr", None) or getattr(node, "value", None)
    return name if isinstance(name, str) else ""


def _numbers(node: ast.expr) -> Iterator[ast.expr]:
    """The numbers that an expression's value may come from, as 64 in `max(1, 64 // ranks)`. `5 * 8` is one."""
    if isinstance(node, ast.Constant | ast.BinOp) and NUMBER.fullmatch(ast.unparse(node).encode()):
        yield node
        return
    inner: list[ast.expr] = []
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult | ast.Div | ast.FloorDiv):
        inner = [node.left]
    elif isinstance(node, ast.IfExp):
        inner = [node.body, node.orelse]
    elif isinstance(node, ast.BoolOp):
        inner = node.values
    elif isinstance(node, ast.Call) and _name(node.func) not in ("size", "range", "max", "view", "reshape"):
        inner = [*node.args, *(keyword.value for keyword in node.keywords if keyword.arg == "default")]
    elif isinstance(node, ast.Call) and _name(node.func) == "max":
        inner = [argument for argument in node.args if not isinstance(argument, ast.Constant)]
    for part in inner:
        yield from _numbers(part)
