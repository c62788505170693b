import pytest

from tests.check.environments import Foreign
from tests.sync.locked import LockedProject


@pytest.fixture
def project(gpulock, index):
    return LockedProject(gpulock, index)


@pytest.fixture
def foreign(gpulock):
    return Foreign(gpulock)
