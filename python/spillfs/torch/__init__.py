"""Keeps a whole model, or its activations or optimizer state, within a memory budget, by swapping to files."""

from ._json import FormatError
from ._model.api import offload, report
from ._model.report import ModelReport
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
    "ModelReport",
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
    "offload",
    "offload_optimizer",
    "report",
]
