"""Draws the table that `benchmarks.models` prints.

python -m benchmarks.models | python -m benchmarks.plot docs/models.png
"""

import sys

import numpy as np
from matplotlib.figure import Figure

if __name__ == "__main__":
    headings, _, *rows = ([cell.strip() for cell in line.strip().strip("|").split("|")] for line in sys.stdin)
    jobs, recipes = (list(dict.fromkeys(row[column] for row in rows)) for column in (0, 1))
    figure = Figure(figsize=(11, 2.9), layout="constrained")
    for column, axes in enumerate(figure.subplots(1, 4, sharey=True), 2):
        for i, recipe in enumerate(recipes):
            cells = [row[column] for row in rows if row[1] == recipe]
            places = np.arange(len(jobs)) + (i + 0.5) * 0.8 / len(recipes) - 0.4
            values = [float(cell.replace(",", "")) for cell in cells]
            bars = axes.barh(places, values, 0.8 / len(recipes), label=recipe, color="#9aa3ad" if i else "#1f6fb2")
            axes.bar_label(bars, cells, padding=3)
        axes.set(
            title=headings[column], xticks=[], yticks=range(len(jobs)), yticklabels=jobs, ylim=(len(jobs) - 0.5, -0.5)
        )
        axes.margins(x=0.3)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right upper", frameon=False)
    figure.savefig(sys.argv[1], dpi=100)
