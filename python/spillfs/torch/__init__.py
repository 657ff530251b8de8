"""Keeps activations and optimizer state within memory budgets, by swapping them to files."""

from ._json import FormatError
from ._offloader import Offloader
from ._optimizer.offloaded import OffloadedOptimizer, offload_optimizer
from ._plan import Plan, PlanEntry
from ._planner import make_plan
from ._profile import ModuleProfile, Profile, TensorProfile
from ._profiler.profiler import Profiler
from ._profiler.records import OperatorProfile, OperatorTensor
from ._report import Event, Report
from ._swap_log import Swap

__all__ = [
    "Event",
    "FormatError",
    "ModuleProfile",
    "OffloadedOptimizer",
    "Offloader",
    "OperatorProfile",
    "OperatorTensor",
    "Plan",
    "PlanEntry",
    "Profile",
    "Profiler",
    "Report",
    "Swap",
    "TensorProfile",
    "make_plan",
    "offload_optimizer",
]
