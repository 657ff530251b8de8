import functools
import gc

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


@pytest.fixture
def wrap(mount):
    """Offloads optimizers."""
    from spillfs.torch import offload_optimizer
    from support.optimizers import BUDGET

    made = []

    def make(optimizer, budget=BUDGET, directory=mount, **options):
        made.append(offload_optimizer(optimizer, directory, budget, **options))
        return made[-1]

    yield make
    for optimizer in made:
        optimizer.close()


@pytest.fixture
def carry(mount):
    """Offloads whole models, by default with a little more than the least budget."""
    from support.models import offloaded

    yield functools.partial(offloaded, directory=mount)
    gc.collect()
