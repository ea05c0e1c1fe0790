"""Single aggregations and single layers."""

from functools import partial

import parts
import pytest
from workloads import arxiv_or_stand_in, graph_inputs

from svi_ext._benchmark.run import tolerance
from svi_ext._benchmark.stock import ENVIRONMENT

on_arxiv = pytest.mark.parametrize("graph", [arxiv_or_stand_in()])


def sparse_inputs(graph, width):
    inputs = graph_inputs(graph)
    return {"edge_index": inputs["edge_index"], "num_nodes": len(inputs["x"]), "width": width}


@pytest.mark.parametrize("width", [40, 128, 256, 512])
@on_arxiv
def test_aggregation(contest, device, graph, width):
    entries = {"ours": partial(parts.aggregation, form="ours")}
    if device.type == "cuda":
        entries["ours on triton"] = partial(parts.aggregation, form="ours", backend="triton")
    for form in ["sparse.mm", "embedding_bag"] + ["sparse.mm reduce"] * (device.type == "cpu"):
        entries[form] = partial(parts.aggregation, form=form), ENVIRONMENT
    agree = [(name, "sparse.mm") for name in entries if name != "sparse.mm"]
    contest(entries, sparse_inputs(graph, width), agree=agree, tolerance=tolerance)


@pytest.mark.parametrize(
    ("rows", "width"),
    [(8, 16), (32, 128), (4096, 16), (4096, 64), (4096, 256), (4096, 2048), (65536, 256)],
)
def test_linear(contest, device, rows, width):
    ours = ["svi", "backprop"] + ["svi on triton"] * (device.type == "cuda")
    entries = {form: partial(parts.linear, form=form) for form in ours}
    entries["stock"] = partial(parts.linear, form="stock"), ENVIRONMENT
    agree = [("backprop", "stock"), *((form, "svi") for form in ours[2:])]
    inputs = {"rows": rows, "width": width, "device": device}
    contest(entries, inputs, agree=agree, tolerance=tolerance)


@on_arxiv
def test_gcn_conv(contest, graph):
    entries = {form: partial(parts.gcn_conv, form=form) for form in ("svi", "backprop", "pyg csr")}
    contest(
        entries, sparse_inputs(graph, 256), agree=[("backprop", "pyg csr")], tolerance=tolerance
    )
