"""Find what a script holds beside its optimizer's parameters: buffers, frozen layers, an averaged copy of the model."""

import gc
from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sweepgrad.audit.observers.shards import is_sharded
from sweepgrad.ledger import Held
from sweepgrad.measure.patching import users_frames
from sweepgrad.measure.sketch import sketch_of
from sweepgrad.measure.trace import plain_name
from sweepgrad.measure.weights import Weight
from sweepgrad.runtime.modes import without_our_modes

SAMPLED = 4096  # elements of each tensor
ROUNDING = 1e-5  # An average of the weights with themselves may have been taken already.


class HeldTensors:
    """Build it before the first step, while a copy of the weights still equals them."""

    def __init__(self, weights: Sequence[Weight]) -> None:
        self.weights, parameters = weights, [weight.stored() for weight in weights]
        things = gc.get_objects()
        modules = [thing for thing in things if issubclass(type(thing), nn.Module) and "_modules" in vars(thing)]
        modules = [module for module in modules if not isinstance(module, nn.parallel.DistributedDataParallel)]
        inner = {id(child) for module in modules for child in module.children()}
        holders = [module for module in modules if id(module) not in inner]
        holders += [thing for thing in things if thing is not parameters and _holds_a_copy(thing, parameters)]
        variables = {id(value): name for frame in users_frames() for name, value in list(frame.f_locals.items())}
        names = [self._name(holder, variables) for holder in holders]
        counts = Counter(names)  # Two that cannot be told apart cannot be matched with another process's.
        self.holders = {name: holder for name, holder in zip(names, holders, strict=True) if counts[name] == 1}
        self.addresses = {t.data_ptr() for h in self.holders.values() for _, t, _ in self._tensors(h) if _is_dense(t)}
        self.addresses_of_weights = {values.data_ptr() for values in parameters if _is_dense(values)}

    @property
    def stepped(self) -> set[int]:
        return {id(tensor) for weight in self.weights for tensor in (weight.parameter, weight.leaf())}

    def _name(self, holder: Any, variables: dict[int, str]) -> str:
        if not isinstance(holder, nn.Module):
            return variables.get(id(holder), "a copy of the weights")
        trained = not self.stepped.isdisjoint(map(id, holder.parameters()))
        return type(holder).__name__ if trained else variables.get(id(holder), f"another {type(holder).__name__}")

    def _tensors(self, holder: Any) -> Iterator[tuple[str, Tensor, bool]]:
        """With its name, and whether it is a buffer."""
        if not isinstance(holder, nn.Module):
            items = holder.items() if isinstance(holder, dict) else enumerate(holder)
            yield from ((str(key), tensor, False) for key, tensor in items if isinstance(tensor, Tensor))
            return
        stepped = self.stepped
        yield from ((name, p, False) for name, p in holder.named_parameters() if id(p) not in stepped)
        for prefix, module in holder.named_modules():
            for name, buffer in module.named_buffers(prefix, recurse=False):
                if name.rpartition(".")[2] not in getattr(module, "_non_persistent_buffers_set", ()):
                    yield name, buffer, True

    def of_each_holder(self) -> list[list[Tensor]]:
        """Without buffers."""
        every = (self._tensors(holder) for holder in self.holders.values())
        return [[tensor for _, tensor, buffer in own if _is_dense(tensor) and not buffer] for own in every]

    @without_our_modes()
    def now(self, step: int) -> Held:
        held = Held(step, [], [], [])
        for prefix, holder in self.holders.items():
            for name, tensor, buffer in self._tensors(holder):
                held.sharded |= is_sharded(tensor)
                if _is_dense(tensor):
                    held.names.append(f"{prefix}.{plain_name(name)}")
                    held.buffers.append(buffer)
                    sample = tensor.detach().reshape(-1)[:: tensor.numel() // SAMPLED | 1]
                    held.sketches.append(sketch_of(sample))
        return held


def _is_dense(tensor: Tensor) -> bool:
    """And of floating point numbers: a counter that follows the micro-batches is no fault."""
    plain = tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested or nn.parameter.is_lazy(tensor))
    return (
        plain
        and tensor.is_floating_point()
        and not is_sharded(tensor)
        and tensor.untyped_storage().size() > 0 < tensor.numel()
    )


def _holds_a_copy(thing: Any, parameters: Sequence[Tensor]) -> bool:
    if type(thing) not in (list, dict, OrderedDict) or not len(parameters) <= len(thing) <= 4 * len(parameters):
        return False
    values, weight = list(thing.values() if isinstance(thing, dict) else thing), parameters[0]
    return all(type(value) is Tensor for value in values) and any(
        (value.shape, value.layout) == (weight.shape, weight.layout)
        and not value.is_meta
        and value.data_ptr() != weight.data_ptr()
        and bool(weight.any())
        and torch.allclose(value.to(weight), weight, rtol=ROUNDING, atol=0)
        for value in values
    )
