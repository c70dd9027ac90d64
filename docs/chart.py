"""Draws a chart of the times that `python -m metricsync bench --json FILE` wrote.

python docs/chart.py FILE PICTURE
"""

from __future__ import annotations

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure


def draw(times: dict[str, dict[str, float]], path: Path) -> None:
    figure = Figure(figsize=(8, 1.4 + 0.6 * len(times)), layout="tight")
    axes = figure.subplots()
    contenders = list(dict.fromkeys(name for row in times.values() for name in row))
    height = 0.8 / len(contenders)
    for offset, name in enumerate(contenders):
        bars = {index + offset * height: row[name] for index, row in enumerate(times.values()) if name in row}
        axes.barh(list(bars), list(bars.values()), height, label=name, alpha=0.55 if offset else 1)
    axes.set_yticks([index + 0.4 - height / 2 for index in range(len(times))], list(times))
    axes.set(xscale="log", xlabel="Milliseconds (shorter is better)")
    axes.invert_yaxis()
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4, frameon=False)
    figure.savefig(path)


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
