"""The checks that `python -m metricsync check` runs. Each takes a `Job`, and raises if it finds a fault."""

from metricsync.tools.checks import accelerator, values
from metricsync.tools.checks.job import Job, Skipped

CHECKS = [*values.CHECKS, *accelerator.CHECKS]
