"""Draws docs/speed.svg from the last run of throughput.py.

python benchmarks/chart.py
"""

import json
import statistics
from pathlib import Path

from common import WORK
from matplotlib import pyplot

if __name__ == "__main__":
    run = json.loads((WORK / "throughput.json").read_text())
    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "deploykit"}
    figure, plots = pyplot.subplots(
        1, len(run["rates"]), sharey=True, squeeze=False, figsize=(9, 2.8), layout="constrained"
    )
    for plot, (model, rates) in zip(plots[0], run["rates"].items(), strict=True):
        names = [name for name in reversed(rates) if "alone" not in name]
        medians = [statistics.median(rates[name]) for name in names]
        spread = [
            [abs(end(rates[name]) - median) for name, median in zip(names, medians, strict=True)] for end in (min, max)
        ]
        bars = plot.barh(
            names, medians, xerr=spread, color=["#3572b0" if name == "deploykit" else "#b4bcc4" for name in names]
        )
        plot.bar_label(bars, fmt="%.0f", padding=4)
        plot.set(title=model, xlabel="images/s, from JPEG file to top-5")
        plot.margins(x=0.12)
        plot.spines[["top", "right"]].set_visible(False)
    figure.suptitle(run["hardware"], fontsize=9, color="#59636e")
    figure.savefig(Path(__file__).parents[1] / "docs/speed.svg", metadata={"Date": None})
