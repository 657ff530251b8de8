"""What is known of one weight or gradient: where its bytes are, and what must happen before they are used."""

from __future__ import annotations

import dataclasses
import mmap
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Literal, NamedTuple, Protocol

import torch

from ..._base.operation import Result
from ..._memory.staging import Part, whole_pages
from .._staging import TensorRing
from .._tensors import is_sole_owner
from .files import FileRange, SwapFile

#: Of the widest element.
_ALIGNMENT = 16


class PendingUpdate(Protocol):
    def run(self, *, is_overwritten: bool = False) -> None: ...

    def needs(self) -> list[Want]: ...


class Dependent(Protocol):
    def detach_from_source(self) -> None: ...


@dataclasses.dataclass(eq=False, repr=False)
class Record:
    name: str
    kind: Literal["weight", "gradient"]
    dtype: torch.dtype
    nbytes: int
    #: Where its bytes lie, except those of extents that are dirty. Empty until it has been written.
    ranges: list[FileRange] = dataclasses.field(default_factory=list)
    #: The one file of `ranges`, if that may be written.
    file: SwapFile | None = None
    extents: list[Extent] = dataclasses.field(default_factory=list)
    is_trained: bool = False
    #: Several modules have it.
    is_tied: bool = False
    #: It is one of the experts of a layer, or all of them, and is used only when tokens are routed to it.
    is_routed: bool = False
    #: It stays in memory once it is there.
    is_chosen: bool = False
    is_from_checkpoint: bool = False
    #: The optimizer's step that has yet to reach this weight, or to use this gradient.
    update: PendingUpdate | None = None
    #: Of a weight: the gradient that the next backward will add to.
    gradient: Record | None = None
    #: Multiplications of a gradient that its file does not have yet. Each extent gets them when it is used.
    scalings: list[Callable[[torch.Tensor], object]] = dataclasses.field(default_factory=list)
    #: A call that gave the gradient's norm while it was in memory, and its result.
    norm: tuple[Any, torch.Tensor] | None = None
    #: Copies of it that are made only when they are used.
    dependents: weakref.WeakSet[Dependent] = dataclasses.field(default_factory=weakref.WeakSet)
    #: A read-only mapping of its file.
    mapping: torch.UntypedStorage | None = None

    @property
    def whole(self) -> Want:
        return Want(self, range(self.nbytes))

    def part(self, start: int, stop: int) -> Want:
        """Those bytes, and as many around them as make the transfer aligned."""
        if self.is_from_checkpoint:
            return Want(self, range(start - start % _ALIGNMENT, stop))
        return Want(self, range(start - start % mmap.PAGESIZE, min(whole_pages(stop), self.nbytes)))

    @property
    def is_blank(self) -> bool:
        return not (self.ranges or self.extents)


class Want(NamedTuple):
    record: Record
    span: range

    def extent(self) -> Extent | None:
        """One that holds all of it."""
        for extent in self.record.extents:
            if extent.span.start <= self.span.start and self.span.stop <= extent.span.stop:
                return extent
        return None

    def unwritten(self) -> list[Extent]:
        """The extents that have newer bytes of it than its file."""
        start, stop = self.span.start, self.span.stop
        return [it for it in self.record.extents if it.is_dirty and it.span.start < stop and start < it.span.stop]


@dataclasses.dataclass(eq=False, repr=False)
class Extent:
    """Some of a record's bytes in memory: in a part of a ring, or else kept in memory of their own."""

    record: Record
    span: range
    #: Of exactly these bytes, so that its use count tells whether any tensor lies in them.
    storage: torch.UntypedStorage
    ring: TensorRing | None = None
    part: Part[torch.Tensor] | None = None
    #: It stays dirty until its write has ended well.
    is_dirty: bool = False
    reads: list[tuple[Future[Result], FileRange]] = dataclasses.field(default_factory=list)
    write: tuple[Future[Result], SwapFile] | None = None
    scalings_applied: int = 0

    @property
    def want(self) -> Want:
        return Want(self.record, self.span)

    @property
    def nbytes(self) -> int:
        return len(self.span)

    @property
    def is_in_use(self) -> bool:
        return not is_sole_owner(self.storage)

    @property
    def transfers(self) -> list[Future[Result]]:
        return [transfer[0] for transfer in (*self.reads, self.write) if transfer]

    @property
    def is_idle(self) -> bool:
        return not self.is_in_use and all(transfer.done() for transfer in self.transfers)
