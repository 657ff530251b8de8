"""Runs pytest in a guest, and reads its report."""

import contextlib
import shutil
import sys
import textwrap
from xml.etree import ElementTree

import pytest

from old_kernels.guest import DRIVES, EXCHANGE
from support.journal import JOURNAL

# Other plugins take seconds to import there. With a line for each test, a guest that is killed shows where it stood.
PYTEST = (sys.executable, "-m", "pytest", "--disable-plugin-autoload", "-p", "pytest_timeout", "--verbose")


@contextlib.contextmanager
def journal_in(guest):
    """Each kind of guest has a journal of its own, since the same tests run in all."""
    inside = guest.exchange / "journal"
    inside.touch()
    kept = JOURNAL and JOURNAL.with_name(f"{guest.version}-{guest.sector_sizes[DRIVES[0].name]}")
    if kept and kept.exists():
        shutil.copy(kept, inside)
    known = inside.stat().st_size
    try:
        yield inside
    finally:
        if kept:
            with kept.open("ab") as journal:
                journal.write(inside.read_bytes()[known:])


def complaints_of_pytest(guest, arguments, seconds, variables=()):
    """What went wrong, as text. It is empty only if some test has passed and none failed."""
    report = guest.exchange / "report.xml"
    with journal_in(guest) as journal:
        command = ["env", *variables, f"SPILLFS_JOURNAL={EXCHANGE / journal.name}", *PYTEST]
        outcome = guest.run(*command, f"--junit-xml={EXCHANGE / report.name}", *arguments, seconds=seconds)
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
    if not journal.read_text():
        return f"No test ran. {outcome}"
    return "" if outcome.status in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED) else str(outcome)
