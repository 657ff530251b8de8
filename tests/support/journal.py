"""A pytest plugin that lets a long run be resumed: it lists the tests that pass in $SPILLFS_JOURNAL, and leaves out
those that are listed.
"""

import os
from pathlib import Path

JOURNAL = Path(os.environ["SPILLFS_JOURNAL"]) if "SPILLFS_JOURNAL" in os.environ else None

_await_teardown = set()


def pytest_collection_modifyitems(config, items):
    passed = set(JOURNAL.read_text().splitlines()) if JOURNAL and JOURNAL.exists() else set()
    config.hook.pytest_deselected(items=[item for item in items if item.nodeid in passed])
    items[:] = [item for item in items if item.nodeid not in passed]


def pytest_runtest_logreport(report):
    if report.passed and report.when == "call":
        _await_teardown.add(report.nodeid)
    elif report.passed and report.nodeid in _await_teardown and JOURNAL:
        with JOURNAL.open("a") as journal:
            print(report.nodeid, file=journal)
