"""Validation curves, and each method's result over the grid of rates."""

import io
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from svi_ext._comparison._wording import NAMES

# Told apart by colour-blind readers, and in grey.
_STYLES: dict[str, dict[str, Any]] = {
    "svi": {"color": "#0072b2", "linestyle": "-"},
    "backprop": {"color": "#d55e00", "linestyle": "--"},
    "warm_start": {"color": "#009e73", "linestyle": ":"},
}
_TITLES = {"shared": "At the shared rate", "best": "Each at its best rate"}
_MOST_TICKS = 6
_WIDE_RANGE = 30


def plot_png(report: Mapping[str, Any], *, caveat: str = "") -> bytes:
    from matplotlib.figure import Figure

    kinds = list(dict.fromkeys(row["rate"] for row in report["rows"]))
    count = len(kinds) + ("best" in kinds)
    figure = Figure(figsize=(1 + 3.3 * count, 3.4), layout="constrained")
    panels = figure.subplots(1, count, sharey=True, squeeze=False)[0]
    for axes, kind in zip(panels, kinds, strict=False):
        _draw_curves(axes, report, kind)
    if "best" in kinds:
        _draw_grid(panels[-1], report)
    low, high = panels[0].dataLim.intervaly
    # An error that explodes would flatten every other curve.
    if report["settings"]["minimize"] and 0 < _WIDE_RANGE * low < high:
        panels[0].set_yscale("log")
    panels[0].set_ylabel(f"Validation {report['settings']['metric']}", parse_math=False)
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"Mean and range over seeds{caveat}", fontsize="medium")
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=90)
    return buffer.getvalue()


def _draw_curves(axes: Any, report: Mapping[str, Any], kind: str) -> None:
    key = f"val_{report['settings']['metric']}"
    for row in (row for row in report["rows"] if row["rate"] == kind):
        method, style = row["method"], _STYLES[row["method"]]
        runs = [run for run in report["runs"] if (run["method"], run["lr"]) == (method, row["lr"])]
        length = min(len(run["history"]) for run in runs)  # until the first seed diverged
        curves = np.array([[epoch[key] for epoch in run["history"][:length]] for run in runs])
        epochs = np.arange(1, length + 1)
        label = f"{NAMES[method]}, {row['lr']:g}" + (" (diverged)" if row["diverged"] else "")
        axes.plot(epochs, curves.mean(0), label=label, marker="o" if length == 1 else "", **style)
        axes.fill_between(
            epochs, curves.min(0), curves.max(0), color=style["color"], alpha=0.15, lw=0
        )
    if report["target"] is not None:
        axes.axhline(report["target"], color="grey", linewidth=0.6, label="target")
    axes.set(title=_TITLES[kind], xlabel="Epoch")
    axes.legend(frameon=False, fontsize="small")


def _draw_grid(axes: Any, report: Mapping[str, Any]) -> None:
    for method, style in _STYLES.items():
        cells = [cell for cell in report["grid"] if cell["method"] == method]
        values = np.array([cell["val"] for cell in cells], dtype=float)  # None, diverged, is a gap
        axes.plot([cell["lr"] for cell in cells], values, marker=".", **style)
    rates = report["settings"]["rates"]
    axes.set_xlim(rates[0] / 1.5, rates[-1] * 1.5)
    axes.set(title="Best epoch, by rate", xlabel="Learning rate", xscale="log")
    labelled = rates[:: math.ceil(len(rates) / _MOST_TICKS)]
    axes.set_xticks(labelled, [f"{rate:g}" for rate in labelled])
    axes.minorticks_off()
