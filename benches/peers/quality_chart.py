#!/usr/bin/env python3
"""Draws docs/quality.svg from the table of methods in docs/quality.md. Needs matplotlib."""

from itertools import takewhile
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

PAGE = Path(__file__).parents[2] / "docs" / "quality.md"
MARKERS = "osD^vPX*"


def curves() -> dict[str, list[tuple[float, float]]]:
    """Give each method's bits and KL. A row with no name continues the one above."""
    rows = PAGE.read_text(encoding="utf-8").partition("\n| method |")[2].splitlines()[2:]
    points: dict[str, list[tuple[float, float]]] = {}
    method = ""
    for row in takewhile(bool, rows):
        name, bits, _, kl, *_ = (cell.strip() for cell in row.split("|")[1:])
        method = name or method
        points.setdefault(method, []).append((float(bits), float(kl)))
    return points


def main() -> None:
    """Draw ours, whose names are in backticks, in colour, and the peers in grey."""
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.add_subplot(xlabel="bits a weight", ylabel="KL divergence", yscale="log")
    peer = {"color": "0.45", "linestyle": ":", "markerfacecolor": "white"}
    for at, (name, points) in enumerate(curves().items()):
        axes.plot(
            *zip(*points, strict=True),
            marker=MARKERS[at % len(MARKERS)],
            label=name.replace("`", ""),
            **({} if name.startswith("`") else peer),
        )
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5, 7)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
