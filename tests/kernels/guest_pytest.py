"""Runs pytest in a guest, and reads its report."""

import sys
import textwrap
from xml.etree import ElementTree

from kernels.guest import EXCHANGE

# Other plugins take seconds to import there. With a line for each test, a guest that is killed shows where it stood.
PYTEST = (sys.executable, "-m", "pytest", "--disable-plugin-autoload", "-p", "pytest_timeout", "--verbose")


def complaints_of_pytest(guest, arguments, seconds):
    """What went wrong, as text. It is empty only if some test passed and none failed."""
    report = guest.exchange / "report.xml"
    outcome = guest.run(*PYTEST, f"--junit-xml={EXCHANGE / report.name}", *arguments, seconds=seconds)
    if outcome.status is None or not report.exists():
        return str(outcome)
    cases = list(ElementTree.parse(report).iter("testcase"))
    failures = [
        f"{case.get('classname')}::{case.get('name')}\n    {textwrap.shorten(problem.get('message', ''), 300)}"
        for case in cases
        for problem in case
        if problem.tag in ("failure", "error")
    ]
    if failures:
        return "\n".join([f"On Linux {guest.version}, {len(failures)} of {len(cases)} tests failed:", *failures])
    if all(case.find("skipped") is not None for case in cases):
        return f"No test ran. {outcome}"
    return str(outcome) if outcome.status else ""
