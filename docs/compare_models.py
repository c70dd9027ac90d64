"""Compares two models on the same patients, and draws the result.

python docs/compare_models.py PICTURE
"""

import sys

import torch
from matplotlib.figure import Figure
from torchmetrics.classification import BinaryAUROC

import metricsync

# Simulated data: 1,000 patients with three scans each. Both models find the same patients hard.
torch.manual_seed(0)
patients = torch.arange(3000) // 3
labels = torch.randint(2, (1000,))[patients]
difficulty = torch.randn(1000)[patients]
scores = {
    name: (skill * (labels - 0.5) + difficulty + 0.4 * torch.randn(3000)).sigmoid()
    for name, skill in (("old", 1.5), ("new", 1.6))
}

bars = {name: metricsync.ErrorBars(BinaryAUROC()) for name in scores}
for rows in torch.arange(3000).split(64):
    for name in bars:
        bars[name].update(scores[name][rows], labels[rows], ids=patients[rows])
old, new = bars["old"].compute(), bars["new"].compute()
gain = new - old
print(f"old {old}, new {new}, gain {gain}, p = {gain.p_value:.1g}")

figure = Figure(figsize=(8, 2.4), layout="tight")
each, paired = figure.subplots(1, 2)
for axes, name, estimate in ((each, "old", old), (each, "new", new), (paired, "new - old", gain)):
    low, high = estimate.interval()
    axes.errorbar([float(estimate)], [name], xerr=float(high - low) / 2, fmt="o", capsize=5)
each.set(title="The two 95% intervals overlap", xlabel="AUROC", ylim=(-0.7, 1.7))
paired.set(title="The paired difference excludes zero", xlabel="Difference in AUROC")
paired.axvline(0, color="gray", linestyle=":")
paired.set_xlim(left=-0.005, right=0.035)
figure.savefig(sys.argv[1])
