import pytest

from metricsync.testing import RankPool


@pytest.fixture(scope="module")
def ranks(ranks):
    """New ranks for each file, from the same fork server: a process cannot get rid of a device type."""
    with RankPool("forkserver") as pool:
        yield pool
