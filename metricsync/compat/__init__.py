"""Every private name of another library that metricsync uses: one module for each library."""

from __future__ import annotations

from collections.abc import Iterable
from importlib import metadata

from metricsync.errors import VersionError

TESTED_WITH = (
    "torch 2.4 to 2.16, torchmetrics 1.4.3 to 1.9, Lightning 2.4 to 2.6 and transformers 4.57 to 5.27"
)


def require(owner: object, names: Iterable[str], distribution: str) -> None:
    """Fail at once, and by name, if a release has dropped something that we rely on."""
    if missing := [name for name in names if not hasattr(owner, name)]:
        where = getattr(owner, "__name__", type(owner).__name__)
        versions = ", ".join(f"{name} {metadata.version(name)}" for name in sorted({distribution, "torch"}))
        raise VersionError(
            f"metricsync needs {', '.join(f'{where}.{name}' for name in missing)}, which is missing with "
            f"{versions}. It is tested with {TESTED_WITH}. Upgrade metricsync, or install versions in those "
            "ranges."
        )
