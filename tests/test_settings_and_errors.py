from datetime import timedelta

import pytest

import metricsync
from metricsync import settings
from metricsync.errors import by_rank, name_ranks


@pytest.mark.parametrize(
    ("name", "value"),
    [("timeout", bad) for bad in (0, -1, "60", True, float("nan"), float("inf"))]
    + [("chunk_bytes", bad) for bad in (0, 1.5, "1MB", 2**31, 10**400)],
    ids=lambda value: str(value)[:12],
)
def test_a_bad_setting_is_named_and_changes_nothing(name, value):
    with pytest.raises((TypeError, ValueError), match=f"{name}=.*give"):
        metricsync.configure(**{"timeout": 5, "chunk_bytes": 4096, name: value})
    assert settings.current == settings.Settings()


def test_settings_in_their_usual_forms():
    metricsync.configure(timeout=timedelta(minutes=2), chunk_bytes=1e6)
    assert settings.current == settings.Settings(120.0, 1_000_000)
    metricsync.configure(timeout=None, chunk_bytes=None)
    assert settings.current == settings.Settings()


def test_a_thousand_ranks_fit_in_a_few_lines():
    assert name_ranks([*range(500), *range(501, 1000), 1005]) == "ranks 0-499, 501-999, 1005"
    assert len(name_ranks(range(0, 2000, 2))) < 100
    assert len(by_rank((index, f"shape ({index},)") for index in range(1000)).splitlines()) == 9
