"""What to import ahead of a script, read from its source without running any of it."""

import ast
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.machinery import PathFinder
from pathlib import Path

from sweepgrad.errors import BadInput
from sweepgrad.sandbox.network import certificates, trackers
from sweepgrad.spec import source
from sweepgrad.spec.cell import Cell

# These are imported outside the sandbox, as torch is, so only well-known ones are. Lightning would always be
# refused, since it reads RANK on import.
LIBRARIES = ("transformers", "accelerate", "peft", "datasets", "pandas", "scipy", "sklearn", "torchvision", "wandb")
NVIDIAS_DRIVER = "/dev/nvidiactl"


@dataclass(frozen=True)
class Import:
    module: str
    names: tuple[str, ...] = ()
    on_use: bool = False  # as for `transformers.Trainer`, which is loaded by no import statement

    @property
    def library(self) -> str:
        return self.module.partition(".")[0]


@dataclass(frozen=True)
class Order:
    imports: tuple[Import, ...]
    variables: Mapping[str, str | None]  # that a run is expected to have set by then. None unsets one.
    stand_in: bool
    learnt: Collection[str] = ()  # those of the variables that are known from a run

    def without(self, library: str) -> "Order | None":
        rest = tuple(one for one in self.imports if one.library != library)
        return replace(self, imports=rest) if rest else None


def for_cells(cells: Sequence[Cell], together: bool = False) -> Order | None:
    """None unless all run one script, or belong `together`.

    A run may have to start again, so none may leave a trace outside its folder.
    """
    if not all(cell.script and (cell.files, cell.network) == ("protect", "read") for cell in cells):
        return None
    try:
        sources = dict.fromkeys((source.locate(cell), cell.stand_in) for cell in cells if not cell.python)
        if len(sources) > 1 and not together:
            return None
        scripts = [Script(found) for found, _ in sources]
    except (BadInput, OSError):  # The ranks will say what is wrong.
        return None
    if not (imports := tuple(dict.fromkeys(one for script in scripts for one in script.imports))):
        return None
    return Order(imports, _of_a_rank(cells[0]) | scripts[0].variables, cells[0].stand_in)


def _of_a_rank(cell: Cell) -> dict[str, str]:
    """A wrong guess here costs only time."""
    variables = cell.variables() | trackers.OFFLINE | certificates.variables()
    if cell.device == "cpu" or not os.path.exists(NVIDIAS_DRIVER):
        variables["CUDA_VISIBLE_DEVICES"] = ""
        if cell.stand_in:
            variables["USE_HUB_KERNELS"] = "NO"
    return variables | {"WANDB_MODE": "disabled"}


class Script:
    """Follows the statements that are sure to run: those at the top level of the script and of its own modules."""

    def __init__(self, script: source.Source) -> None:
        self.imports: list[Import] = []
        self.variables: dict[str, str] = {}  # that it sets before the first of those
        self._roots = [Path.cwd() if script.module else script.path.resolve().parent, *map(Path, script.search)]
        self._seen: set[Path] = set()
        self._follow(script.path)

    def _follow(self, path: Path) -> None:
        if path in self._seen or len(self._seen) > source.MOST_FILES:
            return
        self._seen.add(path)
        if (tree := source.parse(path)) is None:
            return
        for statement in tree.body:
            if isinstance(statement, ast.Import):
                for alias in statement.names:
                    self._import(self._roots, Import(alias.name))
                    if alias.name in LIBRARIES and (names := _attributes(tree, alias.asname or alias.name)):
                        self._import(self._roots, Import(alias.name, names, on_use=True))
            elif isinstance(statement, ast.ImportFrom):
                wanted = Import(statement.module or "", tuple(alias.name for alias in statement.names))
                if statement.level:
                    self._follow_own(path.parents[statement.level - 1 : statement.level], wanted)
                else:
                    self._import(self._roots, wanted)
            elif not self.imports:
                self.variables |= _variable_set_by(statement)

    def _import(self, roots: Sequence[Path], wanted: Import) -> None:
        if not self._follow_own(roots, wanted) and wanted.library in LIBRARIES and _is_installed(wanted.library):
            self.imports.append(wanted)

    def _follow_own(self, roots: Sequence[Path], wanted: Import) -> bool:
        """False if the module is none of the user's."""
        files = [file for root in roots for file in _files_run_by(wanted, root)]
        for file in files:
            self._follow(file)
        return bool(files)


def _files_run_by(wanted: Import, root: Path) -> Iterator[Path]:
    parts = wanted.module.split(".") if wanted.module else []
    modules = [root.joinpath(*parts[: count + 1]) for count in range(len(parts))]
    for module in [*modules, *(root.joinpath(*parts, name) for name in wanted.names)]:
        yield from filter(os.path.isfile, (module / "__init__.py", module.with_name(f"{module.name}.py")))


def _is_installed(library: str) -> bool:
    """A checkout that is installed as editable is the user's code."""
    spec = PathFinder.find_spec(library)
    return bool(spec and spec.origin and source.is_library_file(Path(spec.origin)))


def _attributes(tree: ast.Module, name: str) -> tuple[str, ...]:
    uses = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name))
    return tuple(dict.fromkeys(node.attr for node in uses if ast.unparse(node.value) == name))


def _variable_set_by(statement: ast.stmt) -> dict[str, str]:
    match statement:
        case ast.Assign([ast.Subscript(owner, ast.Constant(str(name)))], ast.Constant(str(value))):
            if ast.unparse(owner) == "os.environ":
                return {name: value}
        case ast.Expr(ast.Call(function, [ast.Constant(str(name)), ast.Constant(str(value))])):
            if ast.unparse(function) == "os.environ.setdefault":
                return {name: os.environ.get(name, value)}
    return {}
