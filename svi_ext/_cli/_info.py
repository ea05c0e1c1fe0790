"""``svi-ext info``: what this installation runs on."""

import argparse
import platform
from typing import Any

import numpy as np
import torch

import svi_ext
from svi_ext._backends import backend_for, instruction_set, status

HELP = "show the back ends, instruction set, threads and versions"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(args: argparse.Namespace) -> dict[str, Any]:
    return {
        "backend": backend_for(torch.empty(0)),
        "backends": status(),
        "instruction_set": instruction_set(),
        "threads": torch.get_num_threads(),
        "platform": platform.platform(),
        "versions": {
            "svi_ext": svi_ext.__version__,
            "torch": str(torch.__version__),
            "numpy": np.__version__,
            "python": platform.python_version(),
        },
    }


def render(report: dict[str, Any]) -> str:
    rows = {"back end on CPU": report["backend"]}
    for name, state in report["backends"].items():
        verdict = "available" if state["available"] else "unavailable"
        rows[f"  {name}"] = f"{verdict}: {state['detail']}" if state["detail"] else verdict
    rows["instruction set"] = report["instruction_set"] or "none"
    rows |= {"threads": report["threads"], "platform": report["platform"], **report["versions"]}
    return "\n".join(f"{label:<17}{value}" for label, value in rows.items())
