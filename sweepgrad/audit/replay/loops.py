"""Read from a script's source whether its loop over the batches can end before the loader does."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

KEEP_EVERY_ITEM = ("enumerate", "tqdm", "iter")
WHOLE_LOADERS = ("accelerate/",)  # Another library's wrapper may end an epoch early.
EXITS = ("exit", "_exit", "quit")
WAYS_OUT = (ast.Break, ast.Return, ast.Yield, ast.YieldFrom, ast.Raise)
SETTINGS = ("args", "cfg", "config", "opt", "opts", "FLAGS")  # Their attributes stay as they are while it runs.


@dataclass(frozen=True)
class Loop:
    understood: bool = False  # It takes every batch, unless one of its `limits` is reached.
    limits: list[ast.Compare] = field(default_factory=list)  # as in `if step >= max_steps: break`
    skips: bool = False  # It holds a `continue`.
    enumerates: bool = False
    switches: list[ast.Compare] = field(default_factory=list)  # its other thresholds, as in `if step < shared: train()`


def place(site: str | None) -> tuple[str, int]:
    file, _, number = (site or ":0").partition(" > ")[0].rpartition(":")
    return file, int(number)


def at(site: str | None) -> Loop:
    """Nothing is known of a loop that is not a `for` on that line, such as a library's."""
    (file, number), library = place(site), (site or "").partition(" > ")[2]
    if library and not library.startswith(WHOLE_LOADERS):
        return Loop()
    try:
        tree = ast.parse(Path(file).read_bytes())
    except (OSError, SyntaxError, ValueError):
        return Loop()
    for loop in ast.walk(tree):
        if isinstance(loop, ast.For) and loop.lineno <= number <= (loop.iter.end_lineno or 0):
            return _read(loop, {*EXITS, *_functions_that_may_exit(tree)})
    return Loop()


def _read(loop: ast.For, exits: set[str]) -> Loop:
    around = _wrappers(loop.iter)
    tests = [test for line in loop.body for test in _tests_before_a_way_out(line, None, exits)]
    parts = [part for test in tests for part in _parts(test)]
    limits = [part for part in parts if isinstance(part, ast.Compare) and _is_plain(part)]
    compared = {ast.dump(side) for limit in limits for side in (limit.left, *limit.comparators)}
    known = all(part in limits or (part and (ast.dump(part) in compared or _is_a_setting(part))) for part in parts)
    skips = any(isinstance(node, ast.Continue) for node in ast.walk(loop))
    switches = [node for node in ast.walk(loop) if isinstance(node, ast.Compare) and _is_a_threshold(node)]
    understood = known and all(name in KEEP_EVERY_ITEM for name in around)
    return Loop(understood, limits, skips, "enumerate" in around, [one for one in switches if one not in limits])


def _tests_before_a_way_out(node: ast.AST, test: ast.expr | None, exits: set[str]) -> Iterator[ast.expr | None]:
    """That of the innermost `if` around each. None for one that stands under no `if`."""
    if isinstance(node, WAYS_OUT) or _name_called(node) in exits:
        yield test
    for child in ast.iter_child_nodes(node):
        inner = node.test if isinstance(node, ast.If) and child is not node.test else test
        yield from _tests_before_a_way_out(child, inner, exits)


def _parts(test: ast.expr | None) -> list[ast.expr | None]:
    return [part for value in test.values for part in _parts(value)] if isinstance(test, ast.BoolOp) else [test]


def _is_plain(test: ast.Compare) -> bool:
    """Its sides can be worked out again with no effect on the script."""
    return len(test.ops) == 1 and not any(isinstance(node, ast.Call | ast.NamedExpr) for node in ast.walk(test))


def _is_a_threshold(test: ast.Compare) -> bool:
    """Not a test that comes round again, such as `step % 100 == 0`."""
    return _is_plain(test) and not any(isinstance(node, ast.Mod) for node in ast.walk(test))


def _is_a_setting(test: ast.expr) -> bool:
    return isinstance(test, ast.Attribute) and getattr(test.value, "id", None) in SETTINGS


def _functions_that_may_exit(tree: ast.Module) -> list[str]:
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    return [f.name for f in functions if any(isinstance(n, ast.Raise) or _name_called(n) in EXITS for n in ast.walk(f))]


def _wrappers(over: ast.expr) -> list[str | None]:
    """The functions that the loader goes through, outermost first. None stands for an object that may be anything."""
    names: list[str | None] = []
    while isinstance(over, ast.Call) and over.args and _name_called(over) != "DataLoader":
        names.append(_name_called(over))
        over = over.args[0]
    is_plain = isinstance(over, ast.Name | ast.Attribute | ast.Subscript) or _name_called(over) == "DataLoader"
    return names if is_plain else [*names, None]


def _name_called(node: ast.AST) -> str | None:
    return getattr(node.func, "id", getattr(node.func, "attr", None)) if isinstance(node, ast.Call) else None
