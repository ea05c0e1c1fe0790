"""Whole training steps."""

from functools import partial

import pytest
import steps
from workloads import arxiv_or_stand_in, step_inputs

GRAPH = arxiv_or_stand_in()


def float32_tolerance(tensor):
    # A few ReLU masks flip between any two float32 runs of this size, which moves the directions.
    return 1e-4 if tensor == "output" else 1e-2


@pytest.mark.parametrize("graph", [GRAPH])
def test_step_against_pyg(contest, graph):
    entries = {
        "svi": steps.ours,
        "svi, no preaggregate": partial(steps.ours_by_hand, preaggregate=False),
        "backprop": partial(steps.ours, rule="backprop"),
        "pyg csr": partial(steps.pyg, form="csr"),
        "algorithm 1": steps.algorithm1,
    }
    agree = [
        ("svi", "algorithm 1"),
        ("svi, no preaggregate", "algorithm 1"),
        ("backprop", "pyg csr"),
    ]
    contest(entries, step_inputs(graph, 256), agree=agree, tolerance=float32_tolerance)
