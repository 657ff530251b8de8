"""Turns a profile into the plan that keeps a budget with the least stall."""

from __future__ import annotations

import bisect
import collections
import heapq
from collections.abc import Callable, Iterable

from .._base.size import Size, parse_size
from ._plan import Plan, PlanEntry
from ._profile import Profile, TensorProfile

_UNMEASURED_BANDWIDTH = 1e9
#: The shares of the budget that candidate plans leave free for transfers under way.
_HEADROOMS = (0.0, 0.05, 0.1, 0.2, 0.3, 0.5, 0.75, 1.0)
#: Transfers are planned as if they took this much longer, since neither they nor the computation keep exact time.
_CAUTION = 1.5
#: Stalls that differ by less than this share of the step count as equal, and the plan that moves least wins.
_NOISE = 0.002


def make_plan(profile: Profile, budget: Size) -> Plan:
    """If no plan can keep the budget, `expected_peak_bytes` says how close this one comes."""
    profile.check()
    limit = parse_size(budget, "budget")
    plans = [_schedule(profile, _choose(profile, limit * (1 - headroom)), limit) for headroom in _HEADROOMS]
    reachable = max(limit, min(plan.expected_peak_bytes for plan in plans))
    plans = [plan for plan in plans if plan.expected_peak_bytes <= reachable]
    tolerable = min(plan.expected_stall_seconds for plan in plans) + _NOISE * max(profile.seconds, default=0)
    return min((plan for plan in plans if plan.expected_stall_seconds <= tolerable), key=lambda p: p.swapped_bytes)


def _by_tick(
    tensors: Iterable[TensorProfile], tick_of: Callable[[TensorProfile], int]
) -> dict[int, list[TensorProfile]]:
    groups = collections.defaultdict(list)
    for tensor in tensors:
        groups[tick_of(tensor)].append(tensor)
    return groups


def _choose(profile: Profile, limit: float) -> list[TensorProfile]:
    """Wherever memory passes the limit, takes out the idle tensor that is needed last."""
    going_idle = _by_tick(profile.tensors, lambda tensor: tensor.idle_from)
    idle: list[tuple[int, int, TensorProfile]] = []
    returning: collections.Counter[int] = collections.Counter()
    chosen, absent = [], 0
    for tick, alive in enumerate(profile.memory()):
        absent -= returning[tick]
        while alive - absent > limit and idle and -idle[0][0] > tick:
            tensor = heapq.heappop(idle)[2]
            chosen.append(tensor)
            absent += tensor.nbytes
            returning[tensor.idle_until] += tensor.nbytes
        # Only now, since a write that starts at one tick frees nothing before the next.
        for tensor in going_idle[tick]:
            heapq.heappush(idle, (-tensor.idle_until, tensor.id, tensor))
    return chosen


def _transfer_seconds(tensor: TensorProfile, bandwidth: float | None) -> float:
    return _CAUTION * tensor.nbytes / (bandwidth or _UNMEASURED_BANDWIDTH)


def _schedule(profile: Profile, chosen: list[TensorProfile], budget: int) -> Plan:
    reads = _read_ticks(profile, chosen, budget)
    writes = {tensor.id: tensor.idle_from for tensor in chosen}
    entries = [
        PlanEntry(
            t.id,
            t.module,
            t.nbytes,
            swap_out=writes.get(t.id),
            swap_in=reads.get(t.id),
            needed_at=min(t.used_at, default=None),
            saved_at=t.saved_at,
            micro_batch=t.micro_batch,
        )
        for t in profile.tensors
    ]
    return Plan(profile.ticks, *_simulate(profile, chosen, reads, budget), entries)


def _read_ticks(profile: Profile, chosen: list[TensorProfile], budget: int) -> dict[int, int]:
    """Each read starts just early enough for the drive to finish it and all later ones, if there is room by then."""
    needed = sorted((t for t in chosen if t.idle_until in t.used_at), key=lambda tensor: tensor.idle_until)
    wanted, start = {}, float("inf")
    for tensor in reversed(needed):
        start = min(start, profile.seconds[tensor.idle_until]) - _transfer_seconds(tensor, profile.read_bandwidth)
        wanted[tensor.id] = bisect.bisect_right(profile.seconds, start) - 1

    changes: collections.Counter[int] = collections.Counter()
    for tensor in chosen:
        changes[tensor.idle_from + 1] += tensor.nbytes
        changes[tensor.idle_until] -= tensor.nbytes
    memory, absent = profile.memory(), 0
    for tick in range(profile.ticks):
        absent += changes[tick]
        memory[tick] -= absent

    ticks = {}
    for tensor in needed:
        tick, earliest = tensor.idle_until, max(wanted[tensor.id], tensor.idle_from + 2)
        while tick > earliest and memory[tick - 1] + tensor.nbytes <= budget:
            tick -= 1
            memory[tick] += tensor.nbytes
        ticks[tensor.id] = tick
    return ticks


def _simulate(profile: Profile, chosen: list[TensorProfile], reads: dict[int, int], budget: int) -> tuple[int, float]:
    """The peak and the stall, with one queue of writes and one of reads."""
    leaving = _by_tick(chosen, lambda tensor: tensor.idle_from)
    returning = _by_tick(chosen, lambda tensor: reads.get(tensor.id, tensor.idle_until))
    writing: dict[int, tuple[float, int]] = {}
    ready_at: dict[int, float] = {}
    peak = absent = 0
    stall = writer_free_at = reader_free_at = 0.0
    for tick, alive in enumerate(profile.memory()):
        now = profile.seconds[tick] + stall
        for tensor in returning[tick]:
            # One that is still being written has never left.
            if writing.pop(tensor.id, None) is None:
                absent -= tensor.nbytes
                if tensor.id in reads:
                    reader_free_at = max(reader_free_at, now) + _transfer_seconds(tensor, profile.read_bandwidth)
                    ready_at[tensor.idle_until] = reader_free_at
        for oldest, (done_at, nbytes) in list(writing.items()):
            if done_at > now and alive - absent <= budget:
                break
            now, absent = max(now, done_at), absent + nbytes
            del writing[oldest]
        peak = max(peak, alive - absent)
        for tensor in leaving[tick]:
            writer_free_at = max(writer_free_at, now) + _transfer_seconds(tensor, profile.write_bandwidth)
            writing[tensor.id] = (writer_free_at, tensor.nbytes)
        stall = max(now, ready_at.get(tick, 0.0)) - profile.seconds[tick]
    return peak, round(max(stall, 0.0), 6)
