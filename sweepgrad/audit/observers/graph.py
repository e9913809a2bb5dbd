"""What the autograd graph behind a loss shows: its precision, and casts of the weights that are out of date."""

import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sweepgrad.runtime.numerics import PRECISIONS

MADE_IN = "sweepgrad"  # in a node's metadata: the first update whose graph held it
MOST_NODES, OUTLINED = 100_000, 24


def _walk(roots: list[Tensor]) -> Iterator[Any]:
    todo = [root.grad_fn for root in roots if root.grad_fn]
    seen: set[object] = set()
    while todo and len(seen) < MOST_NODES:
        node = todo.pop()
        if node not in seen:
            seen.add(node)
            yield node
            todo += [parent for parent, _ in node.next_functions if parent is not None]


def outline(roots: list[Tensor]) -> int:
    """It changes when a term is added to the loss."""
    level = [root.grad_fn for root in roots if root.grad_fn]
    names: list[str] = []
    while level and len(names) < OUTLINED:
        names += [node.name() for node in level]
        level = [parent for node in level for parent, _ in node.next_functions if parent is not None][:OUTLINED]
    return zlib.crc32(" ".join(names).encode())


def precision(roots: list[Tensor]) -> str | None:
    """The coarsest type in the graph."""
    kinds = {metadata.dtype for node in _walk(roots) for metadata in getattr(node, "_input_metadata", ())}
    known = kinds & PRECISIONS.keys()
    return PRECISIONS[max(known, key=lambda kind: torch.finfo(kind).eps)] if known else None


def stale_casts(roots: list[Tensor], step: int) -> list[Tensor]:
    """The parameters whose cast to another type was made in an earlier update, and so holds their old values."""
    casts = (node for node in _walk(roots) if node.name().startswith("ToCopyBackward"))
    sources = ((node, getattr(node.next_functions[0][0], "variable", None)) for node in casts)
    return [source for node, source in sources if source is not None and node.metadata.setdefault(MADE_IN, step) < step]


def leaves(roots: list[Tensor]) -> list[Tensor]:
    """The tensors that a backward would give a gradient."""
    return [node.variable for node in _walk(roots) if hasattr(node, "variable")]
