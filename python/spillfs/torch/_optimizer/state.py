"""All of an optimizer's state: that in the stream, and that which the program is using.

Looking a parameter up *lends* its state: whole tensors are copied out of the stream into an ordinary dict, which is the
state from then on. Once nothing else refers to the dict or its tensors, it is taken back, with any edits.
"""

from __future__ import annotations

import contextlib
import itertools
import mmap
import warnings
from collections.abc import Container, Iterable, Iterator
from typing import Any

import torch

from ..._base.signals import deferring_handlers, deferring_signals
from .._paging import file_mappings, page_out_around
from .chunk import Chunk, State, is_streamed
from .grouping import MASTER, group, needs_master
from .loading import check_fits, part_of_value, tensor_in
from .mapped import MappedFile
from .references import is_reachable, is_shared
from .shards import distributed, local_part, spec_of
from .snapshot import Layout, States
from .snapshot_watch import SnapshotWatch
from .stream import StateStream

#: A chunk is this share of the budget, but no more than the size at which a drive is as fast as it gets.
_CHUNKS_A_BUDGET, _LARGEST_CHUNK = 8, 32 << 20


class StateStore:
    def __init__(self, stream: StateStream, *, may_cut: bool, has_masters: bool, steps_on_loans: bool) -> None:
        self.stream, self._may_cut, self._has_masters = stream, may_cut, has_masters
        self._steps_on_loans = steps_on_loans
        self.set_budget(stream.budget)
        self._numbers = itertools.count()
        self.is_closed = self._is_reading = False
        self._start_empty()

    def _start_empty(self) -> None:
        #: In the order in which they are expected.
        self.chunks: list[Chunk] = []
        self.chunks_of: dict[torch.Tensor, list[Chunk]] = {}
        #: It also holds what is kept under a key that is no parameter.
        self.loans: dict[Any, State] = {}
        #: Those whose state has been deleted, though the stream still has it.
        self._deleted: set[torch.Tensor] = set()
        #: Of each lent master: its id and version, when it last agreed with its weight.
        self._masters: dict[torch.Tensor, tuple[int, int]] = {}
        #: The addresses of lent storages that map `_file`, and so take no memory.
        self._mapped: set[int] = set()
        self._file: MappedFile | None = None
        #: About what the loans take, what they did after the last taking back, and the last one with its size then.
        self._lent_bytes = self._kept_bytes = 0
        self._last: tuple[torch.Tensor, int] | None = None
        #: What `spilled` has left in memory in this step.
        self._temporary_bytes = 0
        self.failure: str | None = None

    def set_budget(self, budget: int) -> None:
        self.budget = self.stream.whole_budget = budget
        #: For loans. Between steps it is the room that the stream keeps for an update.
        self._allowance = budget // (4 if self._steps_on_loans else _CHUNKS_A_BUDGET)
        self.stream.budget = budget - self._allowance if self._steps_on_loans else budget

    def regroup(self, budget: int) -> None:
        """For parameters that have moved to another device before they had any state in the stream."""
        self.chunks, self.chunks_of, self._deleted = [], {}, set()
        self.set_budget(budget)

    @property
    def is_empty(self) -> bool:
        return not any(piece.state for chunk in self.chunks for piece in chunk.pieces)

    def add_chunks_for(self, parameters: Iterable[torch.Tensor]) -> None:
        new = [parameter for parameter in parameters if parameter not in self.chunks_of]
        size = max(min(self.stream.budget // _CHUNKS_A_BUDGET, _LARGEST_CHUNK), 1)
        for pieces in group(new, size, may_cut=self._may_cut, has_masters=self._has_masters):
            chunk = Chunk(next(self._numbers), local_part(pieces[0].parameter).device, pieces)
            self.chunks.append(chunk)
            for piece in pieces:
                self.chunks_of.setdefault(piece.parameter, []).append(chunk)

    def drop_all_but(self, parameters: Container[torch.Tensor]) -> None:
        """Lets go of the other parameters that have no state, so that their memory can be freed."""
        for gone in [each for each in self.chunks_of if each not in parameters and each not in self]:
            for chunk in self.chunks_of.pop(gone):
                chunk.pieces.remove(chunk.piece_of.pop(gone))
            self.chunks = [chunk for chunk in self.chunks if chunk.pieces]

    def check_usable(self, *, may_have_failed: bool = False) -> None:
        if self.is_closed:
            raise RuntimeError("the optimizer has been closed")
        if self.stream.directory.is_inherited:
            if not self.is_empty:
                raise RuntimeError(
                    "this process was forked from the one that has the optimizer's state, and which goes on changing "
                    "it; call state_dict() before the fork"
                )
            self.stream.directory.start_anew()
        if self.failure is not None and not may_have_failed:
            raise RuntimeError(
                f"the optimizer stopped halfway ({self.failure}), so its weights and state no longer agree; "
                "load both from a checkpoint"
            )
        if self._is_reading:
            self.stream.drop_buffers()
            self._is_reading = False

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """The state counts as failed until this has ended well, wherever an interruption comes."""
        with deferring_handlers():
            self.check_usable()
            self.failure = "it was interrupted"
            try:
                with torch.no_grad():
                    yield
            except BaseException as error:
                self.failure = f"{type(error).__name__}: {error}"
                raise
            self.failure = None

    def _copy(self, layout: Layout, file: MappedFile | None) -> States:
        with deferring_handlers(), torch.inference_mode(False), torch.no_grad():
            self.stream.finish_writes()
            self._is_reading = True
            copies = layout.copy_to_memory(self.stream) if file is None else layout.copy_to_file(self.stream, file)
            self._is_reading = False
        return copies

    def new_file(self) -> MappedFile:
        return MappedFile(self.stream.directory.path, max(self.budget - self.stream.held_bytes, 0) // 2)

    def _file_of_loans(self) -> MappedFile:
        """The stream fills up while this file is in use, so its pages get only what loans may take."""
        self._file = self._file or MappedFile(self.stream.directory.path, self._allowance)
        return self._file

    def _is_in_stream(self, parameter: object) -> bool:
        if not isinstance(parameter, torch.Tensor) or parameter in self.loans or parameter in self._deleted:
            return False
        chunks = self.chunks_of.get(parameter, [])
        return bool(chunks) and bool(chunks[0].piece_of[parameter].state)

    def __contains__(self, key: object) -> bool:
        return key in self.loans or self._is_in_stream(key)

    def keys(self, parameters: Iterable[torch.Tensor]) -> list[Any]:
        return list(filter(self.__contains__, dict.fromkeys([*parameters, *self.chunks_of, *self.loans])))

    def snapshot(self, parameters: Iterable[torch.Tensor], watch: SnapshotWatch) -> dict[Any, Any]:
        """All of it, with the large tensors in a file of their own."""
        self.take_back()
        layout = Layout(self.chunks, self._is_in_stream)
        self._is_reading = True
        self.stream.expect(self.chunks)
        lent = list(filter(self.chunks_of.__contains__, self.loans))
        file = self.new_file() if layout.nbytes or lent else None
        copies = self._copy(layout, file)
        for parameter in lent:
            assert file is not None
            copies[parameter] = {key: _copied(value, file) for key, value in self.loans[parameter].items()}
        copies = watch.watched(copies, file)
        return {key: copies[key] if key in copies else self.loans[key] for key in self.keys(parameters)}

    def lend(self, key: Any) -> State:
        """As in torch, a key that has no state is given an empty one."""
        self._count_last()
        self.page_out_if_grown()
        if key not in self.loans:
            layout = Layout(self.chunks_of[key] if self._is_in_stream(key) else (), self._is_in_stream)
            if self._lent_bytes > self._kept_bytes and self._lent_bytes + layout.nbytes > self._allowance:
                self.take_back()
                layout = Layout(self.chunks_of[key] if self._is_in_stream(key) else (), self._is_in_stream)
            self._lend_all(layout, key)
            self.loans.setdefault(key, {})
        self._watch(key)
        return self.loans[key]

    def _lend_all(self, layout: Layout, wanted: Any) -> None:
        """The neighbours in a chunk come too, since they are read anyway, and are likely to be next."""
        is_too_large = layout.nbytes and self._lent_bytes + layout.nbytes > self._allowance
        is_mapped = is_too_large and local_part(wanted).is_cpu
        copies = self._copy(layout, self._file_of_loans() if is_mapped else None)
        for parameter, state in copies.items():
            if is_mapped:
                self._mapped.update(_address(value) for value in state.values() if is_streamed(value, _CPU))
            self._note_master(parameter, state)
        self.loans.update(copies)
        self._lent_bytes += 0 if is_mapped else layout.nbytes
        self.stream.note_peak(self._lent_bytes)
        # The optimizer's temporaries for the previous parameter have just been freed.
        self.stream.heap.trim_if_grown()

    def replace(self, key: Any, state: Any) -> None:
        self._count_last()
        if self._lent_bytes > max(self._allowance, self._kept_bytes):
            self.take_back()
        self.loans[key] = state
        self._last = (key, 0) if key in self.chunks_of else None

    def delete(self, key: Any) -> None:
        if key not in self:
            raise KeyError(key)
        if key in self.chunks_of:
            self._deleted.add(key)
        self.loans.pop(key, None)

    def clear(self) -> None:
        self._deleted.update(self.chunks_of)
        self.loans.clear()

    def replace_all(self, states: dict[Any, Any]) -> None:
        """That very dict holds the state, and all of it stays there for as long as the program refers to the dict."""
        self._deleted.update(self.chunks_of)
        self.loans, self._last = states, None

    @property
    def is_all_lent(self) -> bool:
        return is_shared(vars(self), "loans")

    def _size_of(self, parameter: torch.Tensor) -> int:
        device = local_part(parameter).device
        tensors = (value for value in self.loans.get(parameter, {}).values() if is_streamed(value, device))
        return sum(local_part(tensor).nbytes for tensor in tensors if _address(tensor) not in self._mapped)

    def _watch(self, key: Any) -> None:
        self._last = (key, self._size_of(key)) if key in self.chunks_of else None

    def _count_last(self) -> None:
        """Its borrower may have put new tensors into it."""
        if self._last:
            self._lent_bytes += self._size_of(self._last[0]) - self._last[1]
            self._last = None

    def _note_master(self, parameter: torch.Tensor, state: State) -> None:
        if self._has_masters and isinstance(master := state.get(MASTER), torch.Tensor):
            self._masters[parameter] = id(master), master._version

    def put_master(self, parameter: torch.Tensor, master: torch.Tensor) -> None:
        self.lend(parameter)[MASTER] = master
        self._note_master(parameter, self.loans[parameter])

    def page_out_if_grown(self) -> None:
        if self._file is not None:
            self._file.page_out_if_grown()

    def spilled(self, tensor: torch.Tensor) -> torch.Tensor:
        """The same numbers in a file, if they are many and on the host. For what must exist all at once."""
        if tensor.requires_grad:
            return tensor
        is_small = self._temporary_bytes + tensor.nbytes <= self._allowance // 2
        if is_small or not (is_streamed(tensor, _CPU) and tensor.is_contiguous()) or _address(tensor) in self._mapped:
            self._temporary_bytes += tensor.nbytes if is_small else 0
            return tensor
        self.stream.heap.trim_if_grown()
        return self._file_of_loans().spill(tensor)

    def end_step(self, next_order: list[Chunk]) -> None:
        self._temporary_bytes = 0
        # The step has updated those that are lent.
        for parameter in filter(self.chunks_of.__contains__, self.loans):
            self._note_master(parameter, self.loans[parameter])
        self._settle()
        # Forward hides these reads.
        self.stream.expect(next_order)

    def _settle(self) -> None:
        self.stream.finish_writes()
        self.stream.arrange(self.chunks)
        self.stream.finish_writes()

    def _pass_master_on(self, parameter: torch.Tensor) -> None:
        """A master that the program has edited sets its weight, or else it would seem that the weight had been set."""
        master, seen = self.loans[parameter].get(MASTER), self._masters.get(parameter)
        if seen and isinstance(master, torch.Tensor) and seen != (id(master), master._version):
            parameter.detach().copy_(master)
            self._note_master(parameter, self.loans[parameter])

    def take_back(self) -> None:
        """Puts into the stream what nobody can reach any more, and applies deletions."""
        lent = [key for key in self.loans if key in self.chunks_of]
        for parameter in lent:
            first = self.chunks_of[parameter][0].piece_of[parameter]
            check_fits(first, self.loans[parameter])
            self._pass_master_on(parameter)
        returning = set() if self.is_all_lent else {each for each in lent if not is_reachable(self.loans, each)}
        returning |= {each for each in self._deleted if each not in self.loans}
        if returning:
            # To the program this is no change, so an interruption must not cost it the optimizer.
            with deferring_signals(), torch.inference_mode(False), self.changing():
                self._store(returning, [])
        self._kept_bytes = self._lent_bytes = sum(self._size_of(each) for each in lent)
        self._last = None
        if self._kept_bytes > self.budget and not self.is_all_lent:
            message = "the optimizer's budget is exceeded, since that much of its state is in use at one time"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        if not any(each in self.loans for each in lent):
            self._file, self._mapped = None, set()

    def take_in_loaded(self) -> None:
        """Copies all that a checkpoint has given into the stream, whoever still refers to it."""
        loaded = {key for key in self.loans if key in self.chunks_of}
        for parameter in loaded:
            check_fits(self.chunks_of[parameter][0].piece_of[parameter], self.loans[parameter])
        with torch.no_grad():
            self._store(loaded, file_mappings())
        self.failure = None

    def _store(self, returning: set[torch.Tensor], mappings: list[range]) -> None:
        chunks = {chunk for parameter in returning for chunk in self.chunks_of[parameter]}
        for chunk in filter(chunks.__contains__, self.chunks):
            if all(piece.parameter in returning or not piece.state for piece in chunk.pieces):
                self.stream.acquire_to_overwrite(chunk)
                states: list[State] = [{} for _ in chunk.pieces]
            else:
                states = chunk.states_in(self.stream.acquire(chunk))
            sources: list[torch.Tensor] = []
            for index, piece in enumerate(chunk.pieces):
                if piece.parameter in returning:
                    has_master = self._has_masters and needs_master(piece.parameter)
                    state = {k: v for k, v in self.loans.get(piece.parameter, {}).items() if has_master or k != MASTER}
                    states[index] = {k: part_of_value(piece, v, has_master=has_master) for k, v in state.items()}
                    tensors = [it for it in map(tensor_in, state.values()) if mappings and it is not None]
                    sources += map(piece.part_of, filter(_is_large, tensors))
            self.stream.store(chunk, states)
            self.page_out_if_grown()
            for source in map(local_part, sources):
                page_out_around(source, mappings)
        for parameter in returning:
            for value in self.loans.pop(parameter, {}).values():
                self._mapped.discard(_address(value) if is_streamed(value, _CPU) else 0)
            self._masters.pop(parameter, None)
        self._deleted -= returning
        self._settle()

    def forget(self) -> None:
        self.failure = "it was interrupted"
        if not self.stream.directory.is_inherited:
            self.stream.forget()
        self._is_reading = False
        self._start_empty()

    def close(self) -> None:
        self.is_closed = True
        self.forget()
        self.stream.directory.remove()


_CPU = torch.device("cpu")


def _address(tensor: Any) -> int:
    return local_part(tensor).untyped_storage().data_ptr()


def _is_large(tensor: Any) -> bool:
    return is_streamed(tensor, _CPU) and local_part(tensor).is_contiguous()


def _copied(value: object, file: MappedFile) -> object:
    if not isinstance(value, torch.Tensor):
        return value
    local = local_part(value)
    is_large = is_streamed(value, local.device) and local.is_contiguous() and local.nbytes > mmap.PAGESIZE
    return distributed(file.spill(local), spec_of(value)) if is_large else value.detach().clone()
