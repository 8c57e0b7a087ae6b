import pytest


@pytest.fixture(autouse=True)
def _threads_for_the_kernels():
    """None of the CPU's kernels is tested here, and a second thread only slows the simulator."""
