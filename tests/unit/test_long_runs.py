"""The seeded unit tests at length, in parts that a long run can resume."""

import os

import pytest

from support.system import REPOSITORY, run

pytestmark = [pytest.mark.long, pytest.mark.timeout(3600)]

SCHEDULES_A_PART = 5000


def run_unit_tests(name, **settings):
    variables = {f"SPILLFS_{key.upper()}": str(value) for key, value in settings.items()}
    done = run("cargo", "test", "--locked", "--lib", name, cwd=REPOSITORY, env=os.environ | variables, timeout=None)
    assert "ok. 0 passed" not in done.stdout


@pytest.mark.parametrize("first_seed", range(0, 100_000, SCHEDULES_A_PART))
def test_schedules(first_seed):
    run_unit_tests("a_faulty_drive_never_yields_a_wrong_byte", seed=first_seed, schedules=SCHEDULES_A_PART)


def test_the_fuzzer():
    run_unit_tests("mutated_lines_get_one_line_of_reply", fuzz_lines=5_000_000)
