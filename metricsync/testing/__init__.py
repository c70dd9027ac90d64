"""Real gloo ranks for anyone's tests. With `pytest_plugins = ["metricsync.testing"]` in conftest.py:

>>> def test_total(ranks):
...     assert ranks.run(evaluate, world=3) == [expected] * 3
"""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

from metricsync.compat.torch_names import collectives_started
from metricsync.testing.pool import Outcome, RankPool, RanksFailed

__all__ = ["Outcome", "RankPool", "RanksFailed", "collectives_started", "run"]


def run(function: Callable[..., Any], *args: Any, **options: Any) -> list[Any]:
    """`RankPool.run` on ranks that last for this one call."""
    with RankPool() as pool:
        return pool.run(function, *args, **options)


if importlib.util.find_spec("pytest"):
    import pytest

    @pytest.fixture(scope="session")
    def ranks() -> Iterator[RankPool]:
        """A pool for the whole session. Each pytest-xdist worker has its own."""
        with RankPool() as pool:
            yield pool
