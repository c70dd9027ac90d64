"""MeanAveragePrecision, for boxes and masks.

Each rank reads its own images (`images.py`) and matches their detections to their objects
(`matching.py`). The matches are then put in order of class and score across the ranks, and each rank adds up
its segment of the precision-recall curves (`algorithm.py`). All of it runs on the CPU.
"""

from metricsync.sharded.detection.algorithm import ALGORITHM
