"""Keep the comparisons in FOLDER as results.json, and print them. Usage: collect.py FOLDER"""

import json
import sys
from pathlib import Path
from statistics import fmean


def last_test(runs, cell):
    runs = [run for run in runs if (run["method"], run["lr"]) == (cell["method"], cell["lr"])]
    return None if cell["diverged"] else fmean(run["history"][-1]["test_accuracy"] for run in runs)


def table_row(name, rows, edges):
    marks = {"better": " ▲", "worse": " ▼"}
    cells = [
        name,
        " / ".join(f"{row['lr']:g}" + "†" * (row["lr"] in edges) for row in rows),
        *(
            f"{100 * row['test']:.1f} ± {100 * row['test_std']:.1f}{marks.get(row['verdict'], '')}"
            for row in rows
        ),
        " / ".join(f"{100 * row['test_last']:.1f}" for row in rows),
        " / ".join(str(row["epochs_to_target"] or "-") for row in rows),
    ]
    return f"| {' | '.join(cells)}"


results = {"format_version": 1}
for path in sorted(Path(sys.argv[1]).glob("*/comparison.json")):
    report, name = json.loads(path.read_text()), path.parent.name
    for cell in report["rows"] + report["grid"]:
        cell.pop("seconds_to_target", None)  # They belong to the machine and its load.
        cell["test_last"] = last_test(report["runs"], cell)
    results[name] = {key: report[key] for key in ("settings", "backend", "target", "rows", "grid")}
    rates = report["settings"]["rates"]
    for kind, edges in (("shared", ()), ("best", (rates[0], rates[-1]))):
        if rows := [row for row in report["rows"] if row["rate"] == kind]:
            print(table_row(f"{name}, {kind}", rows, edges), f"({100 * report['target']:.1f}) |")

entries = ",\n".join(f"{json.dumps(name)}: {json.dumps(kept)}" for name, kept in results.items())
Path(__file__).with_name("results.json").write_text(f"{{\n{entries}\n}}\n")
