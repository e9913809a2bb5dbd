"""Follow a forward through the modules that have parameters, which two scripts share whatever they call them."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from sweepgrad.ledger.against import Layer
from sweepgrad.measure.patching import user_site
from sweepgrad.measure.sketch import sketch_of
from sweepgrad.measure.trace import HEAD, ForwardTracer
from sweepgrad.runtime.batches import tensors
from sweepgrad.runtime.modes import without_our_modes

MOST_LAYERS, MOST_EXAMPLES = 1000, 8


class LayerTracer(ForwardTracer):
    def __init__(self, place_of: Callable[[nn.Module], int | None]) -> None:
        """`place_of` gives that of a module's first parameter in the cell's inventory."""
        super().__init__(1, {})
        self.place_of, self.layers = place_of, list[Layer]()

    def enter(self, module: nn.Module, inputs: Any) -> None:
        self._note(module, inputs, is_input=True)

    def leave(self, module: nn.Module, outputs: Any) -> None:
        self._note(module, outputs, is_input=False)

    @without_our_modes()
    def _note(self, module: nn.Module, values: Any, is_input: bool) -> None:
        if next(module.children(), None) is not None and not isinstance(module, nn.MultiheadAttention):
            return  # What it takes and gives may be cut anywhere in the other script.
        tensor = next((t for t in tensors(values) if _has_examples(t)), None)
        place = self.place_of(module)
        if place is None or tensor is None or len(self.layers) == MOST_LAYERS:
            return
        rows = tensor.detach()[:MOST_EXAMPLES]
        name = f"{self.names.get(id(module)) or 'the model'} ({type(module).__name__})"
        words = f"the {'input' if is_input else 'output'} of {name}"
        heads = [row.reshape(-1)[: min(HEAD, row.shape[-1])].double().cpu().numpy().copy() for row in rows]
        sketches = list(map(sketch_of, rows))
        self.layers.append(Layer(place, is_input, words, user_site(), list(rows.shape[1:]), sketches, heads))


def _has_examples(tensor: Tensor) -> bool:
    is_plain = type(tensor) is Tensor and not (tensor.is_sparse or tensor.is_nested)
    return is_plain and tensor.is_floating_point() and tensor.dim() > 1 and tensor.numel() > 0
