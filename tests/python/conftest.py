import pytest

import spillfs


@pytest.fixture(autouse=True)
def no_session_outlives_its_test(volume):
    yield
    spillfs.disconnect()
