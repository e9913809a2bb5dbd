"""Follow one forward from module to module, so that two runs of it show where they first part."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from sweepgrad.ledger import Sketch, Trace
from sweepgrad.measure.patching import is_the_users, site_of, user_site
from sweepgrad.measure.sketch import sketch_of
from sweepgrad.runtime.batches import tensors
from sweepgrad.runtime.modes import past_the_modes

HEAD = 8  # numbers
MOST_PLACES = 400
WRAPPED = ("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")  # by DDP, compile and others


def plain_name(name: str) -> str:
    """Without what wrappers put into it."""
    return ".".join(part for part in name.split(".") if part not in WRAPPED)


def names_of(model: nn.Module) -> dict[int, str]:
    """By each module's id."""
    return {id(module): plain_name(name) for name, module in model.named_modules()}


class ForwardTracer:
    def __init__(self, step: int, names: Mapping[int, str]) -> None:
        self.trace, self.names = Trace(step, [], [], [], [], []), dict(names)
        self._running: list[str] = []

    def enter(self, module: nn.Module, inputs: Any) -> None:
        name, kind = self.names.get(id(module)), type(module).__name__
        label = f"{name} ({kind})" if name else kind
        if self._is_shown(module):
            made_by = f", as {self._running[-1]} computes it" if self._running else ""
            self._add(f"the input of {label}{made_by}", inputs, user_site())
            self._running.append(label)

    def leave(self, module: nn.Module, outputs: Any) -> None:
        if self._is_shown(module) and self._running:
            code = getattr(module.forward, "__code__", None)
            own = site_of(code.co_filename, code.co_firstlineno) if code and is_the_users(code.co_filename) else None
            self._add(f"the output of {self._running.pop()}", outputs, own or user_site())

    def _is_shown(self, module: nn.Module) -> bool:
        wraps = any(name in WRAPPED[1:] for name, _ in module.named_children())
        return not (wraps or isinstance(module, nn.parallel.DistributedDataParallel))

    def _add(self, place: str, values: Any, site: str | None) -> None:
        found = (t for t in tensors(values) if type(t) is Tensor and t.is_floating_point() and t.dim() > 1)
        tensor = next((t for t in found if not (t.is_sparse or t.is_nested) and t.numel()), None)
        if tensor is not None and len(self.trace.places) < MOST_PLACES:
            self.trace.places.append(place)
            self.trace.sites.append(site)
            head, size = _head_and_size(tensor)
            self.trace.heads.append(head)
            self.trace.sketches.append(sketch_of(tensor))
            self.trace.sizes.append(size)


@past_the_modes
def _head_and_size(tensor: Tensor) -> tuple[Sketch, float]:
    """Selective checkpointing must not see this, or it would hand these results to the forward that it runs again."""
    head = tensor.detach()[(0,) * (tensor.dim() - 1)][:HEAD].double().cpu().numpy().copy()
    return head, float(tensor.detach().float().square().mean().sqrt())
