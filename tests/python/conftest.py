import pytest

import spillfs


@pytest.fixture(autouse=True)
def no_session_outlives_its_test(volume):
    yield
    spillfs.disconnect()


@pytest.fixture
def offload(mount):
    """Makes offloaders."""
    from spillfs.torch import Offloader
    from support.training import BUDGET

    made = []

    def make(budget=BUDGET, directory=mount, **options):
        made.append(Offloader(directory, budget, **{"min_size": "16K"} | options))
        return made[-1]

    yield make
    for offloader in made:
        offloader.close()
    spillfs.disconnect()


@pytest.fixture
def model():
    from support.training import layers

    return layers()
