"""MeanAveragePrecision, for boxes and masks.

Each rank reads its own images (`images.py`) and matches their detections to their objects
(`matching.py`). The matches are then put in order of class and score across the ranks (`algorithm.py`), and
each rank adds up its segment of the precision-recall curves (`summary.py`). All of it runs on the CPU.
"""

from metricsync.sharded.detection.algorithm import ALGORITHM
