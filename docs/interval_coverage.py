"""How often the 95% interval of ErrorBars holds the truth, on simulated data.

python docs/interval_coverage.py [RUNS]
"""

import math
import sys
import warnings

import torch
from torchmetrics import MeanMetric, classification, regression

import metricsync


def scores(size):
    labels = torch.randint(2, (size,))
    return (labels - 0.5 + torch.randn(size)).sigmoid(), labels


def nearly_perfect(size):
    labels = torch.randint(2, (size,))
    return labels ^ (torch.rand(size) < 0.01), labels


def pairs(size):
    signal, noise = torch.randn(2, size)
    return signal + noise, signal


def skewed(size):
    return (torch.randn(size).mul(1.5).exp(),)


def normal_cdf(x):
    return (1 + math.erf(x / 2**0.5)) / 2


def true_calibration_error():
    """The scores are calibrated, so this is about zero, and any sample overstates it."""
    return classification.BinaryCalibrationError()(*scores(4_000_000))


torch.manual_seed(0)
# The metric, its data, its true value, and the rows for each id.
CASES = {
    "accuracy": (classification.BinaryAccuracy, scores, normal_cdf(0.5), 1),
    "F1": (classification.BinaryF1Score, scores, normal_cdf(0.5), 1),
    "AUROC": (classification.BinaryAUROC, scores, normal_cdf(0.5**0.5), 1),
    "AUROC, 4 rows for each id": (classification.BinaryAUROC, scores, normal_cdf(0.5**0.5), 4),
    "Spearman": (regression.SpearmanCorrCoef, pairs, 6 / math.pi * math.asin(0.5**0.5 / 2), 1),
    "MSE": (regression.MeanSquaredError, pairs, 1, 1),
    "mean of log-normal values": (MeanMetric, skewed, math.exp(1.5**2 / 2), 1),
    "calibration error of 0": (classification.BinaryCalibrationError, scores, true_calibration_error(), 1),
    "accuracy of 99%": (classification.BinaryAccuracy, nearly_perfect, 0.99, 1),
}

warnings.simplefilter("ignore")
runs = int(sys.argv[1]) if sys.argv[1:] else 400
for name, (make, draw, truth, repeats) in CASES.items():
    bars, cells = metricsync.ErrorBars(make()), []
    for size in (20, 100, 1000):
        hits = unbounded = 0
        for _ in range(runs):
            bars.reset()
            for column in [draw(size)] * repeats:
                bars.update(*column, ids=torch.arange(size))
            low, high = bars.compute().interval()
            hits, unbounded = hits + bool(low < truth < high), unbounded + bool(high.isinf())
        cells.append(
            f"{size} ids {hits / runs:.0%}" + (f" ({unbounded / runs:.0%} infinite)" if unbounded else "")
        )
    print(f"{name:28}{' | '.join(cells)}", flush=True)
