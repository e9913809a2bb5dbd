"""A script's syntax tree, and the places in it that an edit may touch.

The model, the data and its order are out of reach, so that every layout starts from one problem.
"""

import ast
from dataclasses import dataclass

SETTINGS = {"lr", "updates", "groups", "optimizer", "scheduler"}  # Their values, above the loop, may be edited too.
DATA_ORDER = ("sampler.set_epoch(", "loader = ")


@dataclass
class Place:
    """Where a statement stands."""

    block: list[ast.stmt]
    index: int
    owner: ast.AST  # The `for`, `if`, `with` or function whose body the block is.

    @property
    def statement(self) -> ast.stmt:
        return self.block[self.index]

    def put(self, source: str) -> None:
        """Replaces the statement by these."""
        self.block[self.index : self.index + 1] = ast.parse(source).body

    def add_after(self, source: str) -> None:
        self.block[self.index + 1 : self.index + 1] = ast.parse(source).body

    def take(self) -> ast.stmt:
        statement = self.block.pop(self.index)
        if not self.block:
            self.block.append(ast.Pass())
        return statement


class Script:
    def __init__(self, source: str, updates: int):
        self.tree = ast.parse(source)
        self.updates = updates

    @property
    def source(self) -> str:
        return ast.unparse(ast.fix_missing_locations(self.tree)) + "\n"

    @property
    def epoch_loop(self) -> ast.For:
        return next(node for node in self.tree.body if isinstance(node, ast.For))

    def places(self) -> list[Place]:
        """Every statement of the training loop, and of a hand-written optimizer's step."""
        steps = [node for node in ast.walk(self.tree) if isinstance(node, ast.FunctionDef) and node.name == "step"]
        found = []
        for root in [self.epoch_loop, *steps]:
            for owner in ast.walk(root):
                if isinstance(owner, ast.stmt) and hasattr(owner, "body"):
                    found += [Place(owner.body, index, owner) for index in range(len(owner.body))]
        return found

    def actions(self) -> list[Place]:
        """The statements that do something: no plain assignment, no loop over the data, and not `seen += 1`.

        Only an edit ever reads `seen`, so a change to it would mostly be none.
        """
        return [
            place
            for place in self.places()
            if ast.unparse(place.statement) not in ("pass", "seen += 1")
            and not _defines_a_name(place.statement)
            and "model(x)" not in ast.unparse(place.statement)
        ]

    def expressions(self) -> list[tuple[ast.stmt, ast.expr]]:
        """Every expression that may be edited, with the statement that it is part of."""
        statements = [place.statement for place in self.places()]
        for node in self.tree.body:
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) in SETTINGS:
                statements.append(node)
        found = []
        for statement in statements:
            if ast.unparse(statement).startswith(DATA_ORDER):
                continue
            for child in ast.iter_child_nodes(statement):
                if isinstance(child, ast.expr):
                    found += [(statement, node) for node in ast.walk(child) if _is_read(node)]
        return found

    def replace(self, old: ast.expr, source: str) -> None:
        new = ast.parse(source, mode="eval").body

        class Replacer(ast.NodeTransformer):
            def visit(self, node):
                return new if node is old else self.generic_visit(node)

        Replacer().visit(self.tree)


def quoted(statement: ast.stmt) -> str:
    return "`" + " ".join(ast.unparse(statement).split())[:110] + "`"


def _defines_a_name(statement: ast.stmt) -> bool:
    """`loss = f(x)` does, and `loss = loss + term` does not."""
    if not isinstance(statement, ast.Assign) or not isinstance(statement.targets[0], ast.Name):
        return False
    read = {node.id for node in ast.walk(statement.value) if isinstance(node, ast.Name)}
    return statement.targets[0].id not in read


def _is_read(node: ast.AST) -> bool:
    return isinstance(node, ast.expr) and not isinstance(getattr(node, "ctx", None), ast.Store)
