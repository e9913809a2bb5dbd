"""Which parts of a model FSDP may gather one at a time. A forward is watched, so no class needs to be named."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from sweepgrad.runtime.batches import tensors


def find_blocks(model: nn.Module, forward: Callable[[], object]) -> list[str]:
    """Members of a ModuleList or Sequential that run once, and whose weights nothing else holds or reads."""
    lists = (module for module in model.modules() if isinstance(module, nn.ModuleList | nn.Sequential))
    places = _places(model)
    watch = _Watch({child for module in lists for child in module.children() if _stands_alone(child, places)})
    with contextlib.ExitStack() as hooks:
        for block in watch.blocks:
            hooks.enter_context(block.register_forward_pre_hook(watch.enter, prepend=True))
            hooks.enter_context(block.register_forward_hook(watch.leave))
        with watch:
            forward()
    # FSDP learns of the backward through a hook on the output, which a view loses when it is changed in place.
    changed = {block for block, view, version in watch.views if view._version != version}
    fit = {block for block in watch.blocks - watch.unfit - changed if watch.calls[block] == 1}
    chosen = set(_outermost(model, fit, _size(model)))
    return [name for name, module in model.named_modules() if module in chosen]


def _places(module: nn.Module) -> Counter[int]:
    """How often each parameter is held, by id."""
    return Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))


def _stands_alone(module: nn.Module, places: Counter[int]) -> bool:
    """A lone norm is not worth a collective of its own."""
    has_a_matrix = any(p.dim() > 1 for p in module.parameters())
    tied = any(places[parameter] != count for parameter, count in _places(module).items())
    return has_a_matrix and not tied and not isinstance(module, torch.jit.ScriptModule)


def _size(module: nn.Module) -> int:
    return sum(p.numel() for p in module.parameters())


def _outermost(module: nn.Module, fit: set[nn.Module], whole: int) -> Iterator[nn.Module]:
    """One that is most of the model gives way to those inside it."""
    for child in module.children():
        inner = list(_outermost(child, fit, whole))
        if child in fit and not (inner and 2 * _size(child) > whole):
            yield child
        else:
            yield from inner


class _Watch(TorchDispatchMode):
    def __init__(self, blocks: set[nn.Module]) -> None:
        super().__init__()
        self.blocks = blocks
        self.unfit: set[nn.Module] = set()
        self.calls: Counter[nn.Module] = Counter()
        self.views: list[tuple[nn.Module, Tensor, int]] = []  # among the outputs, each with its version then
        self._running: set[nn.Module] = set()
        self._owners: dict[int, set[nn.Module]] = defaultdict(set)
        for block in blocks:
            for parameter in block.parameters():
                self._owners[id(parameter)].add(block)

    def enter(self, block: nn.Module, inputs: Any) -> None:
        self.calls[block] += 1
        self._running.add(block)

    def leave(self, block: nn.Module, inputs: Any, output: Any) -> None:
        self._running.discard(block)
        self.views += [(block, tensor, tensor._version) for tensor in tensors(output) if tensor._is_view()]
        if not tensors(output):
            self.unfit.add(block)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in tensors([args, kwargs]):
            self.unfit |= self._owners.get(id(tensor), set()) - self._running
        return func(*args, **kwargs or {})
