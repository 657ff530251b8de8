"""Keeps the activations that autograd saves within a memory budget, by swapping them to files."""

from ._json import FormatError
from ._offloader import Offloader
from ._plan import Plan, PlanEntry
from ._planner import make_plan
from ._profile import ModuleProfile, Profile, TensorProfile
from ._report import Event, Report

__all__ = [
    "Event",
    "FormatError",
    "ModuleProfile",
    "Offloader",
    "Plan",
    "PlanEntry",
    "Profile",
    "Report",
    "TensorProfile",
    "make_plan",
]
