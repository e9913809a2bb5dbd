"""The collectives that a rank called, and what was concluded from all ranks' together. docs/audit.md has the method."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

from sweepgrad.ledger.entries import entry


@entry
@dataclass
class Place:
    """Where in the script something was called."""

    sites: list[str] = field(default_factory=list)  # the user's lines, from the innermost outwards
    library: str | None = None  # the innermost line of a library other than torch, if the first of those called one
    condition: str | None = None  # the site of an `if` on the rank, under which one of those lines stands
    texts: dict[str, str] = field(default_factory=dict)  # of each of these sites
    function: str | None = None  # of torch.distributed, such as all_gather_object
    owner: str | None = None  # DDP or FSDP, if the call is theirs


@entry
@dataclass(eq=False)
class Collective:
    """A collective, a send or a receive, with all that stays the same each time that a line calls it."""

    kind: str  # all_reduce, barrier, send and so on
    group: str  # torch's name for it
    members: list[int]
    backend: str
    setup: int  # how often the script had called destroy_process_group(), after which names are given anew
    place: Place
    values: int | None = None  # None where ranks may differ in it
    dtype: str | None = None
    size: int | None = None  # in bytes
    operation: str | None = None  # of a reduction
    peer: int | None = None  # the root, or the other end of a send or a receive
    tag: int = 0
    holds_the_gpu: bool = False  # Nothing that is queued after it runs until it has ended.
    handling: str | None = None  # the error that the rank was handling
    batches: int | None = None  # the length of the training loader

    @cached_property
    def terms(self) -> tuple[object, ...]:
        """What all members must agree on. Bytes that are only copied may be of any type."""
        return self.kind, self.peer, self.operation, self.dtype if "reduce" in self.kind else None, self.size


class Leaving(StrEnum):
    DESTROYED = "destroyed"  # It called destroy_process_group().
    ENDED = "ended"  # Its script ended by itself.
    STOPPED = "stopped"  # by sweepgrad, so what it would have called next is not known
    FAILED = "failed"  # Its script raised an error.


@entry
@dataclass
class Left:
    how: str  # one of Leaving
    updates: int
    place: Place
    handling: str | None = None
    batches: int | None = None  # the length of its training loader


class Call(NamedTuple):
    collective: Collective
    number: int  # among all that its rank made
    updates: int  # that the rank had made
    taken: int  # batches, in this pass over the training loader


@dataclass
class Standstill:
    """A rank's word that it has called nothing for a while."""

    calls: int  # so far
    seconds: int  # for which its main thread has been at one instruction
    lines: list[list[str]]  # [site, text] of the user's line, if there is one
    waits: bool  # That instruction can wait for other ranks, and no other thread may call a collective.
    idle: bool  # It uses no CPU. A rank that waits for its GPU does use one.
    new_group: list[int] | None  # the members of a group that it is setting up


@dataclass
class Trail:
    """All that one rank has noted."""

    calls: list[Call] = field(default_factory=list)
    destroyed: list[Left] = field(default_factory=list)
    end: Left | None = None
    standstill: Standstill | None = None


class Parting(StrEnum):
    """How ranks came to disagree."""

    CALLS = "calls"  # They are in collectives of different kinds.
    ARGUMENTS = "arguments"  # The kind is the same, and the size, type, operation or root is not.
    BATCHES = "batches"  # They took different numbers of batches before that.
    GONE = "gone"  # One waits for a rank that has ended.
    CIRCLE = "circle"  # Each waits for another, in different groups or in sends and receives.


@entry
@dataclass
class Mismatch:
    """Proof that the ranks' collectives do not match."""

    how: str  # one of Parting
    text: str
    step: int
    rank: int  # whose call stands apart
    lines: list[list[str]]  # [site, text] of that call: the user's line, and then a library's


@entry
@dataclass
class Drift:
    """From this update on, ranks met in their collectives after different numbers of batches."""

    step: int


@entry
@dataclass
class LimitInReach:
    """The script might have left its loop among the batches that were cut out."""


@entry
@dataclass
class Unproven:
    """Something about the collectives that may be a fault, and could not be decided."""

    id: str
    text: str
    likely: bool  # so that it rules out `equivalent`
