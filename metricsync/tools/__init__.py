"""The commands behind `python -m metricsync`."""
