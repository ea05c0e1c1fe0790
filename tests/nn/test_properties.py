"""Drawn shapes, graphs and options."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.compare import assert_close
from support.examples import RULES, edges, features, prepared, random_weights
from support.steps import assert_step_matches_oracle

from svi_ext import Graph, aggregate, set_rule
from svi_ext._activations import ACTIVATIONS
from svi_ext.nn import SVIGCNConv

pytestmark = pytest.mark.usefixtures("poisoned_outputs")

quick = settings(
    max_examples=60,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
widths = st.integers(1, 70)
options = st.fixed_dictionaries(
    dict.fromkeys(("normalize", "add_self_loops", "improved"), st.booleans())
)


@st.composite
def graphs(draw):
    size = draw(st.integers(1, 20))
    node = st.integers(0, size - 1)
    return size, edges(*draw(st.lists(st.tuples(node, node), max_size=40)))


@quick
@given(
    graph=graphs(),
    options=options,
    shape=st.tuples(widths, widths),
    batch=st.lists(st.integers(1, 3), max_size=2),
    activation=st.sampled_from(list(ACTIVATIONS)),
    norm=st.sampled_from([None, "eval"]),
    rule=st.sampled_from(RULES),
)
def test_any_layer_matches_the_oracle(device, graph, options, shape, batch, activation, norm, rule):
    torch.manual_seed(0)
    size, edge_index = graph[0], graph[1].to(device)
    layer = SVIGCNConv(*shape, activation=activation, norm=norm and "batch", **options)
    layer = set_rule(prepared(layer, device, norm=norm), rule)
    x = features(*batch, size, shape[0], device=device)
    assert_step_matches_oracle(layer, x, edge_index, random_weights(edge_index), **options)


@quick
@given(graph=graphs(), options=options, width=widths)
def test_the_order_of_nodes_and_edges_does_not_matter(device, graph, options, width):
    torch.manual_seed(0)
    size, edge_index = graph
    weights, x = random_weights(edge_index), features(size, width, device=device)
    nodes, order = torch.randperm(size), torch.randperm(len(weights))
    plain = Graph.from_edge_index(edge_index, size, weights, **options).to(device)
    mixed = Graph.from_edge_index(nodes[edge_index[:, order]], size, weights[order], **options)
    assert_close(aggregate(x[nodes.argsort()], mixed.to(device))[nodes], aggregate(x, plain))
