"""A comparison's report as a table, with the notes that a reader needs to trust it."""

from collections.abc import Iterator, Mapping
from typing import Any

from svi_ext._comparison._plan import BASELINE, Plan
from svi_ext._comparison._statistics import CONFIDENCE
from svi_ext._comparison._summary import Row, Summary

NAMES = {"svi": "SVI", "backprop": "backprop", "warm_start": "warm start"}

_WHERE = {"shared": "at the shared rate", "best": "with each at its best rate"}
_VERDICTS = {
    "better": "{name} beats backprop {where}.",
    "worse": "{name} loses to backprop {where}.",
    "within noise": "The difference between {name} and backprop is within the noise {where}.",
}
_LATE = 0.9  # of the epochs
_DECLINE = 0.1  # of the best figure


def notes_on(plan: Plan, summary: Summary) -> Iterator[str]:
    rows, grid = summary.rows, summary.grid
    if summary.rules_coincide():
        yield (
            "SVI and backprop took the same steps, so this says nothing about SVI. It needs an "
            "activation inside a layer: relu(layer(x)) is plain backprop."
        )
    # The rows that decide: the tuned ones, where there are any.
    for row in (row for row in rows if row["rate"] == rows[-1]["rate"]):
        name = NAMES[row["method"]]
        if row["verdict"]:
            yield _sentence(_VERDICTS[row["verdict"]].format(name=name, where=_WHERE[row["rate"]]))
        if row["diverged"]:
            continue
        if row["rate"] == "best" and row["lr"] in (plan.rates[0], plan.rates[-1]):
            side = "lower" if row["lr"] == plan.rates[0] else "higher"
            yield (
                f"The best rate for {name}, {row['lr']:g}, is at the edge of the grid: "
                f"try {side} rates."
            )
        if row["best_epoch"] > _LATE * plan.recipe.epochs:
            yield _sentence(f"{name} was still improving near the end: try more epochs.")
        if abs(row["val_last"] - row["val"]) > _DECLINE * abs(row["val"]):
            yield _sentence(f"{name} ended well short of its best epoch: it needs early stopping.")
    for method in plan.methods:
        rates = [
            f"{cell['lr']:g}" for cell in grid if cell["method"] == method and cell["diverged"]
        ]
        if rates:
            yield _sentence(
                f"{NAMES[method]} diverged for at least one seed at {', '.join(rates)}."
            )
    if len(plan.rates) == 1:
        yield "No other rate was tried, so a difference may only be one of step size."
    if plan.seeds == 1:
        yield "One seed can't tell a difference from noise."


def render(report: Mapping[str, Any], *, caveat: str = "") -> str:
    settings = report["settings"]
    metric, seeds = settings["metric"], settings["seeds"]
    # Accuracies read best in percent; other metrics have units of their own.
    fractions = all(0 <= (cell["test"] or 0) <= 1 for cell in report["grid"])
    scale, digits, unit = (
        (100, ".1f", " (%)") if metric == "accuracy" and fractions else (1, ".4g", "")
    )

    def figure(value: float | None, plus_minus: float | None = None, sign: str = "") -> str:
        if value is None:
            return "-"
        text = f"{scale * value:{sign}{digits}}"
        return text if plus_minus is None else f"{text} +- {scale * plus_minus:{digits}}"

    def cells(row: Row) -> list[str]:
        epochs, seconds, reached = (
            row[key] for key in ("epochs_to_target", "seconds_to_target", "reached_target")
        )
        test = figure(row["test"], row["test_std"])
        return [
            row["rate"],
            NAMES[row["method"]],
            f"{row['lr']:g}",
            figure(row["val"]),
            f"{row['diverged']}/{seeds} diverged" if row["diverged"] else test,
            f"{figure(row['difference'], row['margin'], '+')} {row['verdict'] or ''}",
            ("-" if epochs is None else f"{epochs:g}")
            + ("" if reached == seeds else f" ({reached}/{seeds})"),
            "-" if seconds is None else f"{seconds:.3g}",
        ]

    header = ["rate", "method", "lr", "val", "test", f"test - {BASELINE}", "epochs", "seconds"]
    table = [header, *map(cells, report["rows"])]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in table]
    return "\n".join(
        [
            _sentence(f"{metric}{unit}{caveat} at the best validation epoch, seeds: {seeds}."),
            "",
            *lines,
            "",
            f"test: mean +- standard deviation. test - {BASELINE}: mean +- its {CONFIDENCE:.0%} "
            "margin, paired by seed.",
            f"epochs, seconds: median until validation reaches {figure(report['target'])} "
            "(seeds that did, if not all).",
            "",
            *report["notes"],
        ]
    )


def _sentence(text: str) -> str:
    return text[:1].upper() + text[1:]
