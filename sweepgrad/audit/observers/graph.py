"""What the autograd graph behind a loss shows."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

WATCHED = "sweepgrad"  # in a node's metadata: it is the result of one of torch's loss functions
ARITHMETIC = re.compile("(Abs|Add|Cat|Clone|Div|LinalgVectorNorm|Mean|Mul|Norm|Pow|Sqrt|Stack|Sub|Sum|View)Backward")


def _walk(roots: list[Tensor], stop: Callable[[Any], bool], most: int) -> Iterator[Any]:
    todo = [root.grad_fn for root in roots if root.grad_fn]
    seen: set[object] = set()
    while todo and len(seen) < most:
        node = todo.pop(0)
        if node not in seen and not stop(node):
            seen.add(node)
            yield node
            todo += [parent for parent, _ in node.next_functions if parent is not None]


def hand_written_part(roots: list[Tensor]) -> str | None:
    """What reaches a parameter without passing through one of torch's loss functions.

    `penalty` if that is plain arithmetic on the weights, and `loss` if it may have seen the examples.
    """
    nodes = list(_walk(roots, lambda node: WATCHED in node.metadata, 100_000))
    if all(node.next_functions for node in nodes):
        return None
    return "penalty" if all(ARITHMETIC.match(node.name()) for node in nodes if node.next_functions) else "loss"


def square_sides(roots: list[Tensor]) -> set[int]:
    """The sizes of the square matrices near the loss. With in-batch negatives, one of them is batch x batch."""

    def is_a_weight(node: Any) -> bool:
        return not node.next_functions or node.name().startswith(("TBackward", "ToCopyBackward"))

    inputs = [metadata for node in _walk(roots, is_a_weight, 64) for metadata in getattr(node, "_input_metadata", ())]
    shapes = [metadata.shape for metadata in inputs if not metadata.is_nested_tensor]
    return {shape[0] for shape in shapes if len(shape) == 2 and shape[0] == shape[1]}
