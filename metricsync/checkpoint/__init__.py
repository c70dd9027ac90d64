"""Saves every rank's metric states, and loads them on any number of ranks.

A checkpoint has one part for each rank that saved it (`save.py`, `format.py`), under each metric's path
(`paths.py`). `load.py` checks that it is of these metrics, and `reshard.py` works out this rank's share.
"""

from metricsync.checkpoint.load import StagedLoad
from metricsync.checkpoint.resumable import Resumable
from metricsync.checkpoint.save import save_states
