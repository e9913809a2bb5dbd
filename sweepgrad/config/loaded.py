"""Ranks import the user's modules from their files. Notice when the calling program holds something else."""

import ast
import os
import sys
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from sweepgrad.errors import BadInput
from sweepgrad.spec import syntax


def check(files: Collection[Path]) -> Iterator[str]:
    """Other code is refused. For another value it only yields a warning: an import may be what changed it."""
    names = {path.name for path in files}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if name == "__main__" or not isinstance(file, str) or os.path.basename(file) not in names:
            continue
        if Path(file).resolve() not in files:
            continue
        try:
            tree = syntax.module(Path(file).read_bytes())
            on_disk = compile(tree, file, "exec", dont_inherit=True)
        except (SyntaxError, ValueError):
            continue  # The ranks will show the user's own traceback.
        if _holds_other_code(module, on_disk):
            raise BadInput(
                f"task uses {file}, which has changed since this program imported it, and ranks would run the new "
                f"code. Call importlib.reload({name}), or restart."
            )
        if changed := [key for key, value in _constants(tree) if _differs(vars(module).get(key), value)]:
            yield (
                f"{name}.{changed[0]} has another value in this program than in {file}. Ranks import that file anew, "
                "and will not see the change. Pass the value in task_args, or set it inside the task's function."
            )


def _holds_other_code(module: ModuleType, on_disk: CodeType) -> bool:
    if type(vars(module).get("__loader__")) is not SourceFileLoader:  # pytest's, for one, rewrites what it loads.
        return False
    compiled = list(_nested(on_disk))
    defined = {code.co_qualname for code in compiled}  # A reload leaves the functions that were deleted.
    loaded = (function.__code__ for function in _functions(vars(module).values()))
    own = (code for code in loaded if code.co_filename == on_disk.co_filename and code.co_qualname in defined)
    return any(code not in compiled for code in own)


def _nested(code: CodeType) -> Iterator[CodeType]:
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from (inner, *_nested(inner))


def _functions(members: Iterable[Any]) -> Iterator[FunctionType]:
    """With the methods of classes, and the functions inside decorators."""
    for member in members:
        for found in vars(member).values() if issubclass(type(member), type) else [member]:
            if type(found) is FunctionType:
                yield found
                yield from _functions([vars(found).get("__wrapped__")])


def _constants(tree: ast.Module) -> Iterator[tuple[str, Any]]:
    """Each name that the file sets once, at its top level, to a literal. Empty containers are there to be filled."""
    stores = Counter(n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))
    for node in tree.body:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            try:
                value = ast.literal_eval(node.value)
            except (ValueError, TypeError):
                continue
            if isinstance(target, ast.Name) and stores[target.id] == 1 and value not in ([], {}, set()):
                yield target.id, value


def _differs(loaded: Any, literal: Any) -> bool:
    return type(loaded) is not type(literal) or repr(loaded) != repr(literal)
