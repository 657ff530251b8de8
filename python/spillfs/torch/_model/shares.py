"""Shares one budget out among everything that takes memory."""

from __future__ import annotations

import dataclasses
import math
import mmap

from ..._memory.staging import whole_pages

#: Left to freed memory that the C library has not given back yet, and to pages of mapped files.
#: Each needs `LEAST_SLACK`, for which a small budget gives up a larger share.
_SLACK_SHARE, _LARGEST_SLACK_SHARE, LEAST_SLACK = 1 / 16, 1 / 8, 4 << 20
#: Of what is beyond the least budget, the ring and the optimizer's buffers each take up to this share. Beyond the size
#: that keeps a drive busy, memory saves more by holding data for good.
_BUFFER_SHARE, _AMPLE_BUFFERS = 0.25, 192 << 20
#: Until a step has shown what the activations take, and when they compete with the rest.
_ACTIVATION_SHARE = 0.5
_ACTIVATION_MARGIN = 1.125


@dataclasses.dataclass(frozen=True)
class Needs:
    """All in bytes."""

    #: Small parameters with their gradients, buffers, and whatever else cannot be offloaded.
    fixed: int
    weights: int
    #: The most that one operator needs of the weights, and a typical weight.
    largest_use: int
    typical_weight: int
    is_training: bool = False
    gradients: int = 0
    state: int = 0
    #: What backward holds of the largest gradient before it hands that over.
    gradient_in_making: int = 0
    least_for_state: int = 0
    #: None until a step has shown it.
    activations: int | None = None

    @property
    def least_ring(self) -> int:
        """Beside the largest weight there must be room for a piece of its gradient."""
        beside = min(self.least_for_state, self.largest_use) if self.is_training else 0
        return whole_pages(self.largest_use) + whole_pages(beside) + 4 * mmap.PAGESIZE

    @property
    def least_for_activations(self) -> int:
        return min(2 * self.typical_weight, 16 << 20) if self.is_training else 0

    @property
    def least_budget(self) -> int:
        working = self.least_ring + self.gradient_in_making + self.least_for_state + self.least_for_activations
        return min(_with_slack(self.fixed + working), self.budget_for_all(activations=0))

    def budget_for_all(self, activations: int | None = None) -> int:
        """With which nothing moves."""
        wanted = _ACTIVATION_MARGIN * ((self.activations or 0) if activations is None else activations)
        if not self.is_training:
            return self.fixed + self.weights
        held = self.fixed + self.weights + self.gradients + self.state_with_buffers
        return _with_slack(held + max(math.ceil(wanted), self.least_for_activations))

    @property
    def state_with_buffers(self) -> int:
        """The optimizer makes each chunk anew in a buffer, even if all stay in memory."""
        return self.state + max(self.least_for_state, min(self.state // 3, 64 << 20))


def _with_slack(nbytes: int) -> int:
    if_small = min(nbytes / (1 - _LARGEST_SLACK_SHARE), nbytes + 2 * LEAST_SLACK)
    return math.ceil(max(nbytes / (1 - _SLACK_SHARE), if_small)) + 1


def slack_of(budget: int) -> int:
    return int(max(budget * _SLACK_SHARE, min(budget * _LARGEST_SLACK_SHARE, 2 * LEAST_SLACK)))


@dataclasses.dataclass(frozen=True)
class Shares:
    weights: int
    gradients: int
    state: int
    activations: int
    #: Zero if the weights and gradients are ordinary tensors.
    ring: int = 0

    def traffic(self, needs: Needs) -> int:
        """About how many bytes a step moves, or without an optimizer a forward."""
        weights, gradients = max(needs.weights - self.weights, 0), max(needs.gradients - self.gradients, 0)
        if not needs.is_training:
            return weights
        trained = weights * needs.gradients // max(needs.weights, 1)
        state = min(max(needs.state_with_buffers - self.state, 0), needs.state)
        activations = needs.activations or 0
        spilled = activations - self.activations // 2 if activations > self.activations else 0
        return 2 * weights + trained + 2 * (gradients + state + spilled)


def divide(budget: int, needs: Needs, *, has_stored_weights: bool) -> Shares:
    """What is left after the buffers goes first where a byte saves most: weights move three times a step."""
    room = budget - slack_of(budget) - needs.fixed
    if not has_stored_weights and budget >= needs.budget_for_all(activations=0):
        state = needs.state_with_buffers if needs.is_training else 0
        return Shares(needs.weights, needs.gradients, state, max(room - needs.weights - needs.gradients - state, 0))
    ring, state, activations = needs.least_ring, needs.least_for_state, needs.least_for_activations
    spare = max(room - needs.gradient_in_making - ring - state - activations, 0)
    for_buffers = int(spare * _BUFFER_SHARE)
    more_ring = min(for_buffers, max(_AMPLE_BUFFERS, 2 * needs.typical_weight)) // mmap.PAGESIZE * mmap.PAGESIZE
    more_state = min(for_buffers, _AMPLE_BUFFERS, needs.state)
    spare -= more_ring + more_state

    def take(wanted: float) -> int:
        nonlocal spare
        taken = int(max(min(wanted, spare), 0))
        spare -= taken
        return taken

    if needs.is_training:
        wanted = math.inf if needs.activations is None else _ACTIVATION_MARGIN * needs.activations - activations
        activations += take(min(wanted, _ACTIVATION_SHARE * spare))
    weights, gradients = take(needs.weights), take(needs.gradients)
    state += more_state + take(needs.state_with_buffers - state - more_state)
    return Shares(weights, gradients, state, activations + take(math.inf), ring + more_ring)
