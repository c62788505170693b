import pytest

from tests.sync.locked import LockedProject


@pytest.fixture
def project(gpulock, index):
    return LockedProject(gpulock, index)
