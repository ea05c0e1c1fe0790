"""Bar charts of a contest."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

_OURS, _THEIRS = "#1f6fb2", "#9aa0a6"


def plot_contest(rows: Mapping[str, Mapping[str, Any]], ours: int, title: str, path: Path) -> None:
    """Time and peak memory of each contestant's summary. The first `ours` are highlighted."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1.3 + 0.36 * len(rows)), layout="constrained")
    time, memory = figure.subplots(1, 2, sharey=True, width_ratios=[3, 2])
    colours = [_OURS if index < ours else _THEIRS for index in range(len(rows))]
    low, median, high = (
        [1e3 * row[f"{k}seconds"] for row in rows.values()] for k in ("min_", "", "max_")
    )
    spread = [
        [m - v for m, v in zip(median, low, strict=True)],
        [v - m for m, v in zip(median, high, strict=True)],
    ]
    bars = time.barh(list(rows), median, xerr=spread, color=colours)
    time.bar_label(bars, [f"{value:,.{0 if value >= 100 else 2}f}" for value in median], padding=4)
    time.set_xlabel("Milliseconds for a step (median, with the range)")
    peaks = [row["peak_bytes"] for row in rows.values()]
    bars = memory.barh(list(rows), [(peak or 0) / 1e6 for peak in peaks], color=colours)
    memory.bar_label(bars, ["n/a" if p is None else f"{p / 1e6:,.0f}" for p in peaks], padding=4)
    memory.set_xlabel("Peak memory above the inputs (MB)")
    time.invert_yaxis()
    for axes in (time, memory):
        axes.margins(x=0.18)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title)
    figure.savefig(path, dpi=110)
