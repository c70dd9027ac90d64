"""The metrics of checkpoint_format_1_paths.pt, which two ranks saved with the release that wrote format 1."""

import enum

import numpy as np
from torch import nn
from torchmetrics import Metric, SumMetric
from torchmetrics.wrappers import MetricTracker


class Split(enum.Enum):
    TEST = "test"


class Slotted:
    __slots__ = ("total",)


class Losses(Metric):
    def __init__(self):
        super().__init__()
        self.terms = [SumMetric()]

    def update(self, value):
        self.terms[0].update(value)

    def compute(self):
        return self.terms[0].compute()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.by_class = {np.int64(7): SumMetric(), np.int64(0): SumMetric()}
        keys = ["top-1", "3", 4, "a.b", "None", 2.0, True, ("en", 1), Split.TEST]
        self.by_name = {key: SumMetric() for key in keys}
        self.aliases = dict.fromkeys(["z", "a"], SumMetric())
        self.trackers = {"0.5": MetricTracker(SumMetric(), maximize=True)}
        self.losses, self.slotted = Losses(), Slotted()
        self.slotted.total = SumMetric()

    def saved(self):
        return [*self.by_class.values(), *self.by_name.values(), self.aliases["z"], self.trackers["0.5"]]

    def missed(self):
        return [self.losses.terms[0], self.slotted.total]

    def feed(self):
        self.trackers["0.5"].increment()
        for number, metric in enumerate(self.saved() + self.missed(), start=1):
            metric.update(number)
        return self
