"""What ``compare`` returns and writes."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from svi_ext._comparison._plan import Plan
from svi_ext._comparison._plot import plot_png
from svi_ext._comparison._summary import Row, Summary
from svi_ext._comparison._trials import Trial
from svi_ext._comparison._wording import notes_on, render
from svi_ext._runs._folder import OutputFolder, claim_folder

REPORT, CURVES = "comparison.json", "curves.png"


@dataclass(frozen=True, kw_only=True, repr=False)
class Comparison:
    """What ``compare`` returns. Printing it gives the table. Each attribute is fit for JSON.

    Attributes:
        rows: The table: each method at the shared rate, then each at its best.
        grid: Each method at each rate.
        notes: The verdicts, and reasons to doubt them.
        target: The validation figure to which epochs and seconds are counted.
        settings: The options of the comparison.
        runs: ``method``, ``lr``, ``seed``, ``diverged`` and ``history`` of each run.
    """

    rows: list[Row]
    grid: list[Row]
    notes: list[str]
    target: float | None
    settings: dict[str, Any]
    runs: list[Trial]

    def __repr__(self) -> str:
        return render(vars(self))


def summarise(plan: Plan, trials: Sequence[Trial]) -> Comparison:
    summary = Summary(plan, trials)
    return Comparison(
        rows=summary.rows,
        grid=summary.grid,
        notes=list(notes_on(plan, summary)),
        target=summary.target,
        settings=plan.settings(),
        runs=list(trials),
    )


@contextmanager
def open_folder(
    out: str | os.PathLike[str] | None, *, overwrite: bool
) -> Iterator[OutputFolder | None]:
    if out is None:
        if overwrite:
            raise ValueError("--overwrite needs --out, the comparison's folder")
        yield None
        return
    with claim_folder(out, (REPORT, CURVES)) as folder:
        if not overwrite:
            folder.refuse_earlier_results(
                "choose another folder, or pass --overwrite to replace it"
            )
        yield folder


def save(folder: OutputFolder, report: dict[str, Any], *, caveat: str = "") -> None:
    folder.clear(keep=REPORT)
    folder.write_json(REPORT, report)  # First: the figures outlive a failure to draw them.
    with folder.writing(CURVES) as file:
        file.write(plot_png(report, caveat=caveat))
