"""Which weights stay in memory: those that were chosen, and in the room that is left, those that are used most."""

from __future__ import annotations

import collections

from .record import Extent, Record, Want

#: A newcomer must be this much hotter than what it displaces, so that equals do not take turns.
_LEAD_FACTOR, _LEAD_USES = 1.25, 2
#: All counts are halved when one reaches this, so that old uses fade.
_MOST_USES = 1024


class Residency:
    def __init__(self) -> None:
        self.limit = self.held_bytes = 0
        self._kept: set[Extent] = set()
        #: The chosen ones that have yet to be read.
        self._promised: set[Record] = set()
        self._promised_bytes = 0
        self._uses: collections.Counter[Want] = collections.Counter()
        #: No extent that may be displaced has fewer uses.
        self._fewest_uses = 0

    @property
    def _free_bytes(self) -> int:
        return self.limit - self.held_bytes - self._promised_bytes

    def choose(self, records: list[Record], chosen: set[Record], limit: int) -> list[Extent]:
        """Gives the extents that must leave."""
        for record in records:
            record.is_chosen = record in chosen
        self._promised = chosen - {extent.record for extent in self._kept if extent.nbytes == extent.record.nbytes}
        self.limit, self._promised_bytes, self._fewest_uses = limit, sum(it.nbytes for it in self._promised), 0
        return self._coldest(-self._free_bytes)

    def note_use(self, want: Want) -> None:
        self._uses[want] += 1
        if self._uses[want] >= _MOST_USES:
            self._uses = collections.Counter({each: uses // 2 for each, uses in self._uses.items() if uses > 1})
            self._fewest_uses = 0

    def _coldest(self, nbytes: int) -> list[Extent]:
        """Enough to free `nbytes`, or all that may leave."""
        coldest = []
        may_leave = [extent for extent in self._kept if not (extent.record.is_chosen or extent.is_in_use)]
        for extent in sorted(may_leave, key=lambda extent: self._uses[extent.want]):
            if nbytes > 0:
                coldest.append(extent)
                nbytes -= extent.nbytes
        return coldest

    def room_for(self, want: Want) -> list[Extent] | None:
        """The extents that must leave so that it can stay, or None if it should not stay."""
        record, uses = want.record, self._uses[want]
        if record.is_chosen or record.kind == "gradient":
            return [] if record.is_chosen and want == record.whole else None
        if (lacking := len(want.span) - self._free_bytes) <= 0:
            return [] if uses else None
        if record.is_trained or uses <= _LEAD_FACTOR * self._fewest_uses + _LEAD_USES:
            return None
        coldest = self._coldest(lacking)
        self._fewest_uses = self._uses[coldest[0].want] if coldest else uses
        if sum(extent.nbytes for extent in coldest) < lacking:
            return None
        return coldest if uses > _LEAD_FACTOR * self._uses[coldest[-1].want] + _LEAD_USES else None

    def add(self, extent: Extent) -> None:
        if extent.record.kind == "weight":
            self._kept.add(extent)
            self.held_bytes += extent.nbytes
            self._fewest_uses = min(self._fewest_uses, self._uses[extent.want])
            if extent.record in self._promised:
                self._promised.remove(extent.record)
                self._promised_bytes -= extent.nbytes

    def remove(self, extent: Extent) -> None:
        if extent in self._kept:
            self._kept.remove(extent)
            self.held_bytes -= extent.nbytes
            if extent.record.is_chosen and extent.nbytes == extent.record.nbytes:
                self._promised.add(extent.record)
                self._promised_bytes += extent.nbytes
