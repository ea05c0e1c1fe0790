import pytest
import torch
from support import oracle
from support.compare import assert_close
from support.examples import NODES, features, random_edges, random_weights
from support.steps import linear_loss

from svi_ext import Graph, aggregate


def induced(edge_index, weights, nodes, **options):
    place = {node: index for index, node in enumerate(nodes.tolist())}
    pairs = edge_index.T.tolist()
    kept = [edge for edge, pair in enumerate(pairs) if set(pair) <= place.keys()]
    renumbered = torch.tensor([[place[node] for node in pairs[edge]] for edge in kept])
    return oracle.adjacency(renumbered.view(-1, 2).T, len(nodes), weights[kept], **options)


@pytest.mark.parametrize("options", [{}, {"improved": True}, {"normalize": False}], ids=str)
@pytest.mark.parametrize("size", [0, 1, 23, NODES])
def test_a_subgraph_is_normalised_afresh_in_the_given_order(device, size, options):
    edge_index, nodes = random_edges(device=device), torch.randperm(NODES)[:size]
    weights, x = random_weights(edge_index), features(size, 5)
    graph = Graph.from_edge_index(edge_index, NODES, weights, **options).subgraph(nodes)
    want = induced(edge_index, weights, nodes, **options) @ x
    assert_close(aggregate(x.to(device), graph), want)


def test_a_mask_selects_nodes_in_order(device):
    edge_index, mask = random_edges(), torch.rand(NODES) < 0.6
    graph = Graph.from_edge_index(edge_index, NODES).to(device).subgraph(mask.to(device))
    x = features(int(mask.sum()), 5)
    want = induced(edge_index, torch.ones(131), torch.arange(NODES)[mask]) @ x
    assert_close(aggregate(x.to(device), graph), want)


def test_a_subgraph_of_a_subgraph_follows_the_learnable_weights(device):
    edge_index, outer, inner = random_edges(), torch.randperm(NODES)[:29], torch.randperm(29)[:23]
    weights, x = random_weights(edge_index).requires_grad_(), features(23, 5)
    graph = Graph.from_edge_index(edge_index, NODES, weights).to(device)
    graph = graph.subgraph(outer).subgraph(inner)
    weights.data *= 3
    got = aggregate(x.to(device), graph)
    want = induced(edge_index, weights, outer[inner]) @ x
    assert_close(got, want)
    assert_close(*(torch.autograd.grad(linear_loss(y), weights)[0] for y in (got, want)))


@pytest.mark.parametrize(
    ("nodes", "error", "message"),
    [
        ([0, 3, 3], ValueError, "node 3 more than once"),
        ([-1], ValueError, "node -1"),
        ([NODES], ValueError, f"node {NODES}"),
        ([True, False], ValueError, f"length {NODES}"),
        ([[0, 1]], ValueError, "one dimension"),
        ([0.0], TypeError, "integers"),
    ],
)
def test_bad_nodes(nodes, error, message):
    with pytest.raises(error, match=message):
        Graph.from_edge_index(random_edges(), NODES).subgraph(torch.tensor(nodes))
