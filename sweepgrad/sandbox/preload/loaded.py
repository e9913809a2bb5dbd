"""What this process has imported ahead of a script, and the conditions under which it did."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from sweepgrad.sandbox.preload.order import Order

if TYPE_CHECKING:  # The driver imports this file, and never torch.
    from sweepgrad.sandbox.preload.bindings import Binding

STALE = "stale"  # the kind of a round's file in which a rank says that it needs other imports


@dataclass
class Conditions:
    """What the import of one package asked, with the answers that it got."""

    library: str = ""  # the one in the order that first needed this package
    variables: dict[str, str | None] = field(default_factory=dict)
    # By the file of each function that went through all variables: they, as they were.
    walks: dict[str, dict[str, str]] = field(default_factory=dict)
    modules: set[str] = field(default_factory=set)  # that it looked for, whether or not it found them
    questions: dict[str, tuple[Callable[[], object], object]] = field(default_factory=dict)  # by what they are about
    sets: dict[str, str | None] = field(default_factory=dict)  # the variables that it changed
    drew: bool = False  # random numbers, which shows only in a script that has set its seed by then


@dataclass
class Loaded:
    order: Order
    path: list[str]  # sys.path
    packages: dict[str, Conditions] = field(default_factory=lambda: defaultdict(Conditions))
    on_use: Conditions = field(default_factory=Conditions)  # of the imports that no statement stands for
    repeated: list[Callable[[], object]] = field(default_factory=list)  # calls that each rank must make for itself
    bindings: list["Binding"] = field(default_factory=list)
    tensors: list[Any] = field(default_factory=list)
    stamps: dict[str, str] = field(default_factory=dict)  # of the libraries' files that were read


current: Loaded | None = None
