"""Saves every rank's metric states, and loads them on any number of ranks."""

from metricsync.checkpoint.load import StagedLoad
from metricsync.checkpoint.resumable import Resumable
from metricsync.checkpoint.save import save_states
