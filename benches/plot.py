"""plot.py RESULTS.json OUTPUT.svg: draws each peer's time over brood's, with quartiles, from what wireup.py saved."""

import json
import sys
from pathlib import Path

from matplotlib import rcParams
from matplotlib.figure import Figure

COLOURS = {"pmi2": "#0072b2", "pmix": "#d55e00", "mpiexec": "#009e73", "mpirun": "#cc79a7"}
MARKERS = {"pmi2": "o", "pmix": "s", "mpiexec": "^", "mpirun": "D"}


def main(results: str, output: str) -> None:
    table: dict[str, dict[str, list[float]]] = json.loads(Path(results).read_text())
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "brood"})
    figure = Figure(figsize=(8, 9), layout="constrained")
    axes = figure.subplots()
    for peer, colour in COLOURS.items():
        points = [(ratios[peer], row) for row, ratios in enumerate(table.values()) if peer in ratios]
        rows, (low, middle, high) = [row for _, row in points], ([x[at] for x, _ in points] for at in range(3))
        axes.hlines(rows, low, high, colors=colour)
        axes.scatter(middle, rows, c=colour, marker=MARKERS[peer], label=peer)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log")
    ticks = [0.5, 1, 2, 5, 10, 20, 50]
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.set_yticks(range(len(table)), list(table))
    axes.invert_yaxis()
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.set_axisbelow(True)
    axes.set_xlabel("The peer's time over brood's (right of the line, brood is faster)")
    axes.legend(loc="lower right")
    figure.savefig(output, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
