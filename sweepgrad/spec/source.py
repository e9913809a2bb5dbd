"""Find a task's or script's code and fingerprint it, without running any of it."""

import ast
import hashlib
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from sweepgrad.errors import TaskError
from sweepgrad.spec import rewrites, syntax, values
from sweepgrad.spec.cell import BUILT_IN, Cell

CONFIG_SUFFIXES = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".py")
MOST_FILES = 300  # Imports are followed to this many files, so that a large code base does not slow each start.
_PACKAGE = Path(__file__).parents[1]


@dataclass(frozen=True)
class Source:
    path: Path
    module: str | None  # its importable name; None for a plain file
    function: str | None  # None for a script
    search: tuple[str, ...] = ()  # the folders in a PYTHONPATH that stands in front of a script
    targets: tuple[str, ...] = ()  # what a task's arguments name for hydra.utils.instantiate to import


def locate(cell: Cell, import_path: Sequence[str] = ()) -> Source:
    """Relative paths start at the working directory. Raises BadInput when there is nothing to run.

    `import_path` holds more folders that a task's modules may lie in: the sys.path of a program that started the sweep.
    """
    if cell.task:
        return replace(_locate_task(cell.task, import_path), targets=targets(cell.task_args))
    return _locate_script(cell)


def fingerprint(cell: Cell, import_path: Sequence[str] = ()) -> str:
    digests = sorted(hashlib.sha256(path.read_bytes()).hexdigest() for path in code_files(cell, import_path))
    return hashlib.sha256("".join(digests).encode()).hexdigest()[:16]


def code_files(cell: Cell, import_path: Sequence[str] = ()) -> set[Path]:
    """The entry file, the user's modules that it imports, and config files among its arguments."""
    files = set(own_files(locate(cell, import_path), import_path))
    if cell.script:
        named = (Path(cell.workdir or ".", word.rpartition("=")[2]) for word in cell.command())
        files |= {path.resolve() for path in named if path.suffix in CONFIG_SUFFIXES and os.path.isfile(path)}
        files |= rewrites.edited(cell.rewrites()).keys()
    return files


def parameters(task: str, import_path: Sequence[str] = ()) -> tuple[list[str], bool]:
    """The names that the task's function takes, and whether it may take others, as far as its file shows."""
    source = _locate_task(task, import_path)
    tree = parse(source.path)
    if tree is None:
        return [], True
    found = [node for node in tree.body if isinstance(node, ast.FunctionDef) and node.name == source.function]
    assigned = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    if len(found) != 1 or source.function in assigned:
        return [], True
    taken = [argument.arg for argument in found[0].args.args + found[0].args.kwonlyargs]
    return taken, bool(found[0].decorator_list or found[0].args.kwarg)


def check_arguments(cell: Cell, import_path: Sequence[str]) -> None:
    """Refuses a `task_args` name that the task's function plainly does not take."""
    taken, takes_others = parameters(str(cell.task), import_path)
    if not takes_others:
        refuse_other_arguments(str(locate(cell, import_path).function), taken, cell.task_args)


def targets(arguments: Any) -> tuple[str, ...]:
    """The dotted names under each `_target_` in a task's arguments."""
    if isinstance(arguments, dict):
        own = [arguments["_target_"]] if isinstance(arguments.get("_target_"), str) else []
        return (*own, *targets(list(arguments.values())))
    return tuple(name for item in arguments for name in targets(item)) if isinstance(arguments, list) else ()


def refuse_other_arguments(function: str, taken: Sequence[str], given: Mapping[str, Any]) -> None:
    for name, value in given.items():
        if name not in taken:
            fix = f"{function}() takes {', '.join(taken) or 'no arguments'}.{values.suggestion(name, taken)}"
            raise values.refuse(f"task_args.{name}", value, fix)


def require_unchanged(cell: Cell, submitted: str, import_path: Sequence[str] = ()) -> None:
    if fingerprint(cell, import_path) != submitted:
        raise TaskError(
            f"{locate(cell, import_path).path} or a file that it uses changed after the sweep was submitted, so it "
            "was not run. Run the same command again to use the new code."
        )


def _locate_task(task: str, import_path: Sequence[str]) -> Source:
    if task in BUILT_IN:
        return Source(_PACKAGE / "tasks" / f"{task}.py", f"sweepgrad.tasks.{task}", "task")
    where, colon, function = task.rpartition(":")
    if not (colon and function.isidentifier()):
        where, function = task, "task"
    if where.lower().endswith(".py") or "/" in where:
        source = Source(Path(os.path.realpath(values.path("task", where))), None, function)
        if not os.path.isfile(source.path):
            raise values.refuse("task", task, f"there is no file {source.path}. Check the path.")
    elif path := find_module(where, import_path):
        source = Source(path, where, function)
    else:
        raise values.refuse(
            "task",
            task,
            "use text, digits, file.py, file.py:function or package.module:function."
            + values.suggestion(task, BUILT_IN),
        )
    if not _may_define(source.path, function):
        raise values.refuse("task", task, f"{source.path} has no {function}(). Define it, or name yours: {where}:NAME.")
    return source


def _locate_script(cell: Cell) -> Source:
    """A refusal names only the script, as its arguments may hold a token."""
    first, *rest = cell.command()
    root = Path(cell.workdir or ".").absolute()
    folders = [*filter(None, cell.variables().get("PYTHONPATH", "").split(os.pathsep)), *["."] * bool(cell.workdir)]
    search = tuple(os.path.abspath(root / folder) for folder in folders)
    if first == "-m":
        path = find_module(f"{rest[0]}.__main__", search, root) or find_module(rest[0], search, root)
        path = path or (Path(cell.python) if cell.python else None)  # It may be installed only there.
        if path is None:
            raise values.refuse("script", f"-m {rest[0]}", f"no module {rest[0]} can be imported from {root}.")
        return Source(path, rest[0], None, search)
    path = values.path("script", os.path.join(root, os.path.expanduser(first)) if cell.workdir else first)
    if path.suffix == ".ipynb":
        raise values.refuse("script", first, "export the notebook first, with `jupyter nbconvert --to script`.")
    if not os.path.isfile(path):
        raise values.refuse("script", first, f"there is no file {path}. Check the path; quote it if it has spaces.")
    return Source(path, None, None, search)


def find_module(name: str, import_path: Sequence[str] = (), root: Path | None = None) -> Path | None:
    """Like importlib.util.find_spec, but it imports no parent package: one might import torch."""
    top, *inner = name.split(".")
    if not all(part.isidentifier() for part in (top, *inner)):
        return None
    spec = _find_top_level(top, [str(root or Path.cwd()), *import_path])
    if spec is None:
        return None
    if not inner:
        return Path(spec.origin) if spec.has_location and spec.origin else None
    for folder in spec.submodule_search_locations or ():
        files = _module_files(Path(folder), inner)
        if files and (files[-1].name == f"{inner[-1]}.py" or files[-1].parts[-2:] == (inner[-1], "__init__.py")):
            return files[-1]
    return None


def _find_top_level(name: str, folders: list[str]) -> ModuleSpec | None:
    own = PathFinder.find_spec(name, folders)
    if own and own.origin is not None:
        return own
    # A plain folder of that name counts only if no real package lies further along the path.
    installed = next(filter(None, (finder.find_spec(name, None) for finder in sys.meta_path)), None)
    if own and installed and installed.origin is None:
        own.submodule_search_locations = [
            *(own.submodule_search_locations or ()),
            *(installed.submodule_search_locations or ()),
        ]
        return own
    return installed or own


def _module_files(root: Path, parts: list[str]) -> list[Path]:
    """The files that importing root/a/b/c would run, as far as they exist."""
    files = []
    for part in parts:
        files += [path for path in (root / part / "__init__.py", root / f"{part}.py") if os.path.isfile(path)][:1]
        root /= part
    return files


def parse(path: Path) -> ast.Module | None:
    try:
        return syntax.module(path.read_bytes())
    except (SyntaxError, ValueError):
        return None  # The ranks will show the user's own traceback.


def _may_define(path: Path, name: str) -> bool:
    tree = parse(path)
    if tree is None:
        return True
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name in (name, "__getattr__"):
            return True
        if isinstance(node, ast.alias) and (node.asname or node.name) in (name, "*"):
            return True
        if isinstance(node, ast.Name) and node.id in (name, "globals"):
            return True
    return False


def own_files(source: Source, import_path: Sequence[str] = ()) -> list[Path]:
    """The entry file and what it imports or targets in the user's folders, nearest first. Libraries are left out."""
    found = [source.path.resolve()] if source.path.exists() else []

    def add(paths: Iterable[Path]) -> None:
        for path in map(Path.resolve, paths):
            if path not in found and not is_library_file(path):
                found.append(path)

    packages = source.path.parents[: (source.module or "").count(".")]
    add(package / "__init__.py" for package in packages if (package / "__init__.py").exists())
    named = [target.split(".") for target in source.targets]
    for parts in named:  # This also finds a package of the user's that is installed as editable.
        add(filter(None, (find_module(".".join(parts[:count]), import_path) for count in range(1, len(parts)))))
    roots = _import_roots(source, import_path)
    for path in found:  # The list grows as it is walked.
        imported = list(_imports(path))
        if path == found[0]:
            imported += [(0, parts) for parts in named]
        for dots, parts in imported:
            folders = path.parents[dots - 1 : dots] if dots else roots
            for folder in folders:
                add(_module_files(folder, parts))
        if len(found) > MOST_FILES:
            break
    return found


def _import_roots(source: Source, import_path: Sequence[str]) -> Sequence[Path]:
    """The folders in which an absolute import may find a module of the user's."""
    search = [Path(entry).absolute() for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    roots = [source.path.parent, Path.cwd(), *map(Path, (*import_path, *source.search)), *search]
    if source.module:
        roots += source.path.parents[: source.module.count(".") + 2]
    return list(dict.fromkeys(roots))


def is_library_file(path: Path) -> bool:
    installed = {"site-packages", "dist-packages"} & set(path.parts)
    return bool(installed) or path.is_relative_to(sysconfig.get_path("stdlib")) or path.is_relative_to(_PACKAGE)


def _imports(path: Path) -> Iterator[tuple[int, list[str]]]:
    """(leading dots, dotted name) for each thing that the file imports."""
    tree = parse(path)
    if tree is None:
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = node.module.split(".") if node.module else []
            yield from ((node.level, [*package, alias.name]) for alias in node.names)
