"""Hand examples from one replay to another where no DataLoader gives them: as the tensors that reach the model.

Those are the model's arguments, the script's variables at that moment, and whatever meets the model's output on its way
to the loss. The receiving script's own tensors take on the others' values in place, so all names for them follow.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from sweepgrad.audit.observers.forwards import examples_among
from sweepgrad.audit.replay.tape import Key, MicroBatch
from sweepgrad.ledger import Role, Seen
from sweepgrad.measure.patching import user_site, users_frames
from sweepgrad.runtime.batches import tensors, tensors_within
from sweepgrad.runtime.collating import region
from sweepgrad.runtime.shards import local

REDUCING = {
    *("sum", "mean", "std", "var", "std_mean", "var_mean", "max", "min", "amax", "amin", "median", "norm", "prod"),
    *("nansum", "nanmean", "nanmedian", "quantile", "nanquantile", "logsumexp", "vector_norm", "linalg_vector_norm"),
    *("softmax", "log_softmax", "cumsum", "cumprod"),  # These keep the shape.
}
JOINING = {"cat", "concat", "repeat"}
NOT_KEPT = "not kept"  # ends the key of a tensor that the twin must compute from those that it was given
SOURCE = "source"  # begins the key of one that a statistic of the batch is taken from
MOST_ITEMS = 16  # in a list or dict that may be a batch
MOST_TIMES_THE_INPUT = 64  # A variable with more elements is a data set.


def _is_data(tensor: Tensor) -> bool:
    plain = tensor.layout == torch.strided and not tensor.is_nested and not isinstance(tensor, nn.Parameter)
    return plain and tensor.dim() > 0 and tensor.grad_fn is None


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _is_over_the_rows(name: str, arguments: Sequence[Any]) -> bool:
    """The call mixes the rows of its first argument: it names their axis, or takes one tensor and no axis."""
    if name not in REDUCING or not (given := tensors(arguments)) or given[0].is_nested or not given[0].dim():
        return False
    values = (item for value in arguments for item in (value if isinstance(value, tuple | list) else [value]))
    axes = [value for value in values if type(value) is int][name.endswith("norm") :]  # A norm's first is its order.
    return bool({0, -given[0].dim()}.intersection(axes)) if axes else len(given) == 1


def _storage(tensor: Tensor) -> int:
    return local(tensor).untyped_storage().data_ptr()


def _within(value: Any, depth: int) -> Iterator[tuple[Key, Tensor]]:
    if issubclass(type(value), Tensor):
        yield (), value
    elif depth and issubclass(type(value), Mapping | list | tuple) and len(value) <= MOST_ITEMS:
        for place, item in enumerate(value.values() if isinstance(value, Mapping) else value):
            yield from (((place, *path), tensor) for path, tensor in _within(item, depth - 1))


def _names(arguments: Any) -> dict[int, str]:
    """Of a forward's keyword arguments, and of what a dict among its arguments holds, by id."""
    args, kwargs = arguments
    items = [item for named in (*args, kwargs) if isinstance(named, Mapping) for item in named.items()]
    return {id(value): name for name, value in reversed(items) if isinstance(name, str)}


def _hides_tensors(arguments: Any, given: Sequence[Tensor]) -> bool:
    """Beside those that are handed over, in an object such as FlexAttention's mask."""
    args, kwargs = arguments
    within = (tensor for value in (*args, *kwargs.values()) for tensor in tensors_within(value) if _is_data(tensor))
    return not {id(tensor) for tensor in given}.issuperset(map(id, within))


class Inputs:
    """Finds a micro-batch's tensors, and calls `meet` with each."""

    def __init__(self) -> None:
        self.on = False
        self.first: Key | None = None  # of the input that holds the examples
        self._calls = self._rows = 0
        self._operations: Counter[tuple[str, str]] = Counter()

    def meet(self, key: Key, tensor: Tensor) -> None:
        raise NotImplementedError

    def meet_hidden_ones(self) -> None:
        """The model is also given tensors that cannot be handed over."""

    def next_micro_batch(self) -> None:
        self.first, self._calls, self._operations = None, 0, Counter()

    def forward(self, arguments: Any) -> None:
        given = [tensor for tensor in tensors_within(arguments) if _is_data(tensor)]
        if self.first:  # What requires a gradient by now is the model's own output, detached.
            given = [tensor for tensor in given if not tensor.requires_grad]
        if not self.on or (first := examples_among(given)) is None:
            return
        self._calls += 1
        names = _names(arguments)
        keys: list[Key] = [("argument", self._calls, names.get(id(tensor), n)) for n, tensor in enumerate(given)]
        if self.first is None:
            self.first = next(key for key, tensor in zip(keys, given, strict=True) if tensor is first)
            self._rows = len(first)
            shape, most = first.shape[:2], MOST_TIMES_THE_INPUT * max(1024, first.numel())
            self.meet(self.first, first)
            if _hides_tensors(arguments, given):
                self.meet_hidden_ones()
            variables = [
                (("variable", frame.f_code.co_name, name, *path), tensor)
                for frame in users_frames()
                for name, value in list(frame.f_locals.items())
                for path, tensor in _within(value, depth=2)
                if _is_data(tensor) and tensor.numel() <= most and not any(tensor is other for other in given)
            ]
            for key, tensor in sorted(variables, key=lambda pair: -len(pair[0])):  # A plain name has the last word.
                self.meet_variable(key, tensor, shape)
        for key, tensor in zip(keys, given, strict=True):
            if key != self.first:
                self.meet(key, tensor)

    def meet_variable(self, key: Key, tensor: Tensor, shape: Sequence[int]) -> None:
        self.meet(key, tensor)

    def operation(self, name: str, arguments: Any) -> None:
        """One that runs outside the model."""
        if not (self.on and self.first) or name == "backward":  # The gradient that it is given is no data.
            return
        data = [tensor for tensor in tensors(arguments) if _is_data(tensor) and not tensor.requires_grad]
        if any(tensor.requires_grad for tensor in tensors(arguments)):
            kind = "operand"
        elif _is_over_the_rows(name, arguments) and any(len(tensor) == self._rows for tensor in data):
            kind = SOURCE
        else:
            return
        self._operations[kind, name] += bool(data)
        for number, tensor in enumerate(data):
            self.meet((kind, name, self._operations[kind, name], number), tensor)


class InputRecorder(Inputs):
    """The exact replay's side. A tensor that was computed from its whole batch is not kept: the twin must compute it
    from its own, or the dependence would be hidden.
    """

    def __init__(self, fact: Callable[..., None]) -> None:
        super().__init__()
        self.fact = fact
        self.kept: MicroBatch = {}
        self.variables: dict[Key, tuple[Tensor, int]] = {}  # seen in the update in progress, with their versions
        self._mixed: Any = WeakIdKeyDictionary()  # tensor: {a number of rows that were mixed to make it: where}

    def follow(self, name: str, arguments: Any, result: Any) -> None:
        given = [tensor for tensor in tensors(arguments) if not tensor.is_nested]
        made = [tensor for tensor in tensors(result) if not (tensor.requires_grad or tensor.is_nested)]
        if not (given and made) or name.endswith("_like") or name.startswith("new_"):
            return
        mixed = {rows: site for tensor in given for rows, site in self._mixed.get(tensor, {}).items()}
        if given[0].dim() and len(given[0]) > 1:
            other_rows = made[0].shape[:1] != given[0].shape[:1]
            if name in REDUCING and (other_rows or _is_over_the_rows(name, arguments)):
                mixed[len(given[0])] = user_site()
            elif name in JOINING and other_rows:
                mixed[len(made[0])] = user_site()
        if mixed:
            for tensor in made:
                self._mixed[tensor] = mixed

    def meet(self, key: Key, tensor: Tensor) -> None:
        """It counts as computed from its batch if as many rows were mixed as it has."""
        if len(tensor) not in (mixed := self._mixed.get(tensor, {})):
            self.kept[key] = tensor.detach().to("cpu", copy=True)
        elif key[0] not in ("variable", SOURCE):
            self.fact(Seen.BATCH_STATISTICS, True, mixed[len(tensor)])
            self.kept[(*key, NOT_KEPT)] = torch.empty(0)

    def meet_hidden_ones(self) -> None:
        self.fact(Seen.BATCH_STATISTICS)

    def meet_variable(self, key: Key, tensor: Tensor, shape: Sequence[int]) -> None:
        """One that is as it was for the micro-batch before, such as a batch still to come, is not this one's."""
        earlier, version = self.variables.get(key, (None, 0))
        self.variables[key] = (tensor, _version(tensor))
        unchanged = earlier is tensor and version == _version(tensor)
        if not unchanged and set(tensor.shape[:2]) & set(shape):
            self.meet(key, tensor)


class InputFeeder(Inputs):
    """The other replays' side."""

    def __init__(self, role: str, padded: bool) -> None:
        """`padded`: a DataLoader has given this script the same examples, so its tensors have the right padding."""
        super().__init__()
        self.only_first, self.copies, self.padded = role in (Role.PIECE, Role.LAST_PIECE), role == Role.COPIES, padded
        self.joins = role not in (Role.EXACT_AGAIN, Role.LOW, Role.NUDGED)
        self.micro_batches: list[MicroBatch] = []  # to be joined into the next one
        self.fed = False  # the input that holds the examples
        self._axis = 0
        self._given: list[Tensor] = []  # in this micro-batch
        self._derived: Any = WeakIdKeyDictionary()  # those, and what has been computed from them

    def follow(self, name: str, arguments: Any, result: Any) -> None:
        if any(tensor in self._derived for tensor in tensors(arguments)):
            for tensor in tensors(result):
                self._derived[tensor] = True

    def next_micro_batch(self) -> None:
        super().next_micro_batch()
        self._given = []

    def meet_hidden_ones(self) -> None:
        self.fed &= not self.joins

    def meet(self, key: Key, tensor: Tensor) -> None:
        if self.joins and any((*key, NOT_KEPT) in kept for kept in self.micro_batches[:1]):
            self.fed &= tensor in self._derived
        if not self.micro_batches or any(key not in kept for kept in self.micro_batches):
            return
        if key[0] in ("operand", SOURCE) and _storage(tensor) in map(_storage, self._given):
            return  # A slice of the whole batch is not made of the same slice of each micro-batch.
        parts = [kept[key] for kept in self.micro_batches]
        if key != self.first and len(parts) > 1 and all(torch.equal(part, parts[0]) for part in parts):
            return  # such as arange(len(batch))
        parts = parts[:1] * len(parts) if self.copies else parts
        if self.only_first and tensor.shape == parts[0].shape:
            parts = parts[:1]
        if (joined := self._join(tensor, parts, key == self.first)) is not None:
            tensor.data = (parts[0] if self.only_first else joined).to(tensor, copy=True)
            self._given.append(tensor)
            self._derived[tensor] = True
            self.fed |= key == self.first

    def _join(self, own: Tensor, parts: list[Tensor], first: bool) -> Tensor | None:
        """Only if the result has the shape of the script's own tensor."""
        if any(part.dim() != own.dim() for part in parts):
            return None
        if len(parts) == 1:
            return parts[0] if parts[0].shape == own.shape else None
        axes = [axis for axis in range(own.dim()) if any(part.shape[axis] != own.shape[axis] for part in parts)]
        if not axes or sum(part.shape[axes[0]] for part in parts) != own.shape[axes[0]]:
            return None
        self._axis = axes[0] if first else self._axis
        rows = self.micro_batches[0].get(self.first or (), parts[0]).shape[self._axis]
        if self._axis and parts[0].shape[axes[0]] != rows:
            return None  # Flattened with time first, the examples' values are interleaved.
        if len(axes) == 1:
            return torch.cat(parts, axes[0])
        joined = own.detach().to("cpu", copy=True)
        for part, ends in zip(parts, itertools.pairwise([0, *itertools.accumulate(map(len, parts))]), strict=True):
            if not self.padded or (place := region(joined, part, range(*ends))) is None:
                return None
            place.copy_(part)
        return joined
